//! The functions that we call, under the names and with the arguments of NVIDIA's headers.
#![expect(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;

use anyhow::{Context, Result};
use cudarc::cublaslt::sys as lt;
use cudarc::cudnn::sys as dnn;
use cudarc::driver::sys as cu;
use cudarc::nccl::sys as nc;
use cudarc::nvrtc::sys as rtc;
use libloading::os::unix::Library;

use super::text;

/// A call that did not return 0.
#[derive(Debug)]
pub(crate) struct Failed {
    function: &'static str,
    status: c_int,
    meaning: String,
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with status {}: {}", self.function, self.status, self.meaning)
    }
}

impl std::error::Error for Failed {}

/// `checked` functions become methods that turn a status into an error, and `raw` ones are only fields.
/// A status is an integer here, since a newer library may return one that cudarc's enum lacks.
macro_rules! table {
    (
        $table:ident from $sys:ident;
        checked { $($name:ident($($argument:ident: $type:ty),*);)* }
        raw { $($raw:ident($($raw_type:ty),*) -> $result:ty;)* }
    ) => {
        pub(crate) struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
            $(pub(crate) $raw: unsafe extern "C" fn($($raw_type),*) -> $result,)*
        }

        impl $table {
            pub(super) fn load(library: &'static Library) -> Result<Self> {
                $(let _: unsafe fn($($type),*) -> _ = $sys::$name;)*
                Ok(Self {
                    $($name: symbol(library, stringify!($name))?,)*
                    $($raw: symbol(library, stringify!($raw))?,)*
                })
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller keeps the function's documented contract.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*

            pub(crate) fn check(&self, function: &'static str, status: c_int) -> Result<()> {
                if status == 0 { Ok(()) } else { Err(Failed { function, status, meaning: self.explain(status) }.into()) }
            }
        }
    };
}

fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: `F` is the function's type in NVIDIA's header, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name) };
    Ok(*found.with_context(|| format!("it has no function {name}"))?)
}

table! {
    Driver from cu;
    checked {
        cuDriverGetVersion(version: *mut c_int);
        cuDeviceGetCount(count: *mut c_int);
        cuDeviceGet(device: *mut cu::CUdevice, ordinal: c_int);
        cuDeviceGetName(name: *mut c_char, len: c_int, device: cu::CUdevice);
        cuDeviceGetAttribute(value: *mut c_int, attribute: cu::CUdevice_attribute, device: cu::CUdevice);
        cuDeviceTotalMem_v2(bytes: *mut usize, device: cu::CUdevice);
        cuDevicePrimaryCtxRetain(context: *mut cu::CUcontext, device: cu::CUdevice);
        cuCtxSetCurrent(context: cu::CUcontext);
        cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
        cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        cuMemAlloc_v2(address: *mut cu::CUdeviceptr, bytes: usize);
        cuMemFree_v2(address: cu::CUdeviceptr);
        cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
        cuMemFreeHost(address: *mut c_void);
        cuMemcpyAsync(to: cu::CUdeviceptr, from: cu::CUdeviceptr, bytes: usize, stream: cu::CUstream);
        cuMemsetD8Async(to: cu::CUdeviceptr, value: u8, bytes: usize, stream: cu::CUstream);
        cuStreamCreateWithPriority(stream: *mut cu::CUstream, flags: c_uint, priority: c_int);
        cuStreamWaitEvent(stream: cu::CUstream, event: cu::CUevent, flags: c_uint);
        cuStreamSynchronize(stream: cu::CUstream);
        cuEventCreate(event: *mut cu::CUevent, flags: c_uint);
        cuEventRecord(event: cu::CUevent, stream: cu::CUstream);
        cuEventSynchronize(event: cu::CUevent);
        cuEventDestroy_v2(event: cu::CUevent);
        cuModuleLoadData(module: *mut cu::CUmodule, image: *const c_void);
        cuModuleGetFunction(function: *mut cu::CUfunction, module: cu::CUmodule, name: *const c_char);
        cuFuncSetAttribute(function: cu::CUfunction, attribute: cu::CUfunction_attribute, value: c_int);
        cuLaunchKernel(
            function: cu::CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
            block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: cu::CUstream,
            arguments: *mut *mut c_void, extra: *mut *mut c_void
        );
    }
    raw {
        cuInit(c_uint) -> c_int;
        cuEventQuery(cu::CUevent) -> c_int;
        cuEventElapsedTime(*mut f32, cu::CUevent, cu::CUevent) -> c_int;
        cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    }
}

impl Driver {
    fn explain(&self, status: c_int) -> String {
        let mut meaning = std::ptr::null();
        // SAFETY: the driver writes a static string, or null.
        unsafe {
            (self.cuGetErrorString)(status, &mut meaning);
            text(meaning)
        }
    }
}

table! {
    Nvrtc from rtc;
    checked {
        nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        nvrtcCreateProgram(
            program: *mut rtc::nvrtcProgram, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char
        );
        nvrtcAddNameExpression(program: rtc::nvrtcProgram, expression: *const c_char);
        nvrtcGetLoweredName(program: rtc::nvrtcProgram, expression: *const c_char, symbol: *mut *const c_char);
        nvrtcCompileProgram(program: rtc::nvrtcProgram, option_count: c_int, options: *const *const c_char);
        nvrtcGetProgramLogSize(program: rtc::nvrtcProgram, bytes: *mut usize);
        nvrtcGetProgramLog(program: rtc::nvrtcProgram, log: *mut c_char);
        nvrtcGetCUBINSize(program: rtc::nvrtcProgram, bytes: *mut usize);
        nvrtcGetCUBIN(program: rtc::nvrtcProgram, cubin: *mut c_char);
        nvrtcDestroyProgram(program: *mut rtc::nvrtcProgram);
    }
    raw {
        nvrtcGetErrorString(c_int) -> *const c_char;
    }
}

impl Nvrtc {
    fn explain(&self, status: c_int) -> String {
        // SAFETY: the string is static.
        unsafe { text((self.nvrtcGetErrorString)(status)) }
    }
}

table! {
    CublasLt from lt;
    checked {
        cublasLtCreate(handle: *mut lt::cublasLtHandle_t);
        cublasLtMatmulDescCreate(
            operation: *mut lt::cublasLtMatmulDesc_t, compute: lt::cublasComputeType_t, scale: lt::cudaDataType_t
        );
        cublasLtMatmulDescSetAttribute(
            operation: lt::cublasLtMatmulDesc_t, attribute: lt::cublasLtMatmulDescAttributes_t,
            value: *const c_void, bytes: usize
        );
        cublasLtMatmulDescDestroy(operation: lt::cublasLtMatmulDesc_t);
        cublasLtMatrixLayoutCreate(
            layout: *mut lt::cublasLtMatrixLayout_t, dtype: lt::cudaDataType, rows: u64, cols: u64, leading: i64
        );
        cublasLtMatrixLayoutSetAttribute(
            layout: lt::cublasLtMatrixLayout_t, attribute: lt::cublasLtMatrixLayoutAttribute_t, value: *const c_void,
            bytes: usize
        );
        cublasLtMatrixLayoutDestroy(layout: lt::cublasLtMatrixLayout_t);
        cublasLtMatmulPreferenceCreate(preference: *mut lt::cublasLtMatmulPreference_t);
        cublasLtMatmulPreferenceSetAttribute(
            preference: lt::cublasLtMatmulPreference_t, attribute: lt::cublasLtMatmulPreferenceAttributes_t,
            value: *const c_void, bytes: usize
        );
        cublasLtMatmulPreferenceDestroy(preference: lt::cublasLtMatmulPreference_t);
        cublasLtMatmulAlgoGetHeuristic(
            handle: lt::cublasLtHandle_t, operation: lt::cublasLtMatmulDesc_t, a: lt::cublasLtMatrixLayout_t,
            b: lt::cublasLtMatrixLayout_t, c: lt::cublasLtMatrixLayout_t, d: lt::cublasLtMatrixLayout_t,
            preference: lt::cublasLtMatmulPreference_t, wanted: c_int,
            results: *mut lt::cublasLtMatmulHeuristicResult_t, found: *mut c_int
        );
        cublasLtMatmul(
            handle: lt::cublasLtHandle_t, operation: lt::cublasLtMatmulDesc_t, alpha: *const c_void,
            a: *const c_void, a_layout: lt::cublasLtMatrixLayout_t, b: *const c_void,
            b_layout: lt::cublasLtMatrixLayout_t, beta: *const c_void, c: *const c_void,
            c_layout: lt::cublasLtMatrixLayout_t, d: *mut c_void, d_layout: lt::cublasLtMatrixLayout_t,
            algorithm: *const lt::cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
            stream: lt::cudaStream_t
        );
    }
    raw {
        cublasLtGetVersion() -> usize;
        cublasLtGetStatusString(c_int) -> *const c_char;
    }
}

impl CublasLt {
    pub(crate) fn is_refusal(error: &anyhow::Error) -> bool {
        let refused = lt::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as c_int;
        error.downcast_ref::<Failed>().is_some_and(|failed| failed.status == refused)
    }

    fn explain(&self, status: c_int) -> String {
        // SAFETY: the string is static.
        unsafe { text((self.cublasLtGetStatusString)(status)) }
    }
}

table! {
    Cudnn from dnn;
    checked {
        cudnnCreate(handle: *mut dnn::cudnnHandle_t);
        cudnnSetStream(handle: dnn::cudnnHandle_t, stream: dnn::cudaStream_t);
        cudnnBackendCreateDescriptor(
            kind: dnn::cudnnBackendDescriptorType_t, descriptor: *mut dnn::cudnnBackendDescriptor_t
        );
        cudnnBackendSetAttribute(
            descriptor: dnn::cudnnBackendDescriptor_t, name: dnn::cudnnBackendAttributeName_t,
            kind: dnn::cudnnBackendAttributeType_t, count: i64, values: *const c_void
        );
        cudnnBackendGetAttribute(
            descriptor: dnn::cudnnBackendDescriptor_t, name: dnn::cudnnBackendAttributeName_t,
            kind: dnn::cudnnBackendAttributeType_t, room: i64, count: *mut i64, values: *mut c_void
        );
        cudnnBackendFinalize(descriptor: dnn::cudnnBackendDescriptor_t);
        cudnnBackendDestroyDescriptor(descriptor: dnn::cudnnBackendDescriptor_t);
        cudnnBackendExecute(
            handle: dnn::cudnnHandle_t, plan: dnn::cudnnBackendDescriptor_t, pack: dnn::cudnnBackendDescriptor_t
        );
    }
    raw {
        cudnnGetVersion() -> usize;
        cudnnGetCudartVersion() -> usize;
        cudnnGetErrorString(c_int) -> *const c_char;
        cudnnGetLastErrorString(*mut c_char, usize) -> ();
    }
}

impl Cudnn {
    fn explain(&self, status: c_int) -> String {
        let mut detail = [0; 512];
        // SAFETY: the first string is static, and the second is given less room than the zeroed buffer has.
        unsafe {
            (self.cudnnGetLastErrorString)(detail.as_mut_ptr(), detail.len() - 1);
            format!("{} {}", text((self.cudnnGetErrorString)(status)), text(detail.as_ptr()))
                .trim()
                .to_owned()
        }
    }
}

table! {
    Nccl from nc;
    checked {
        ncclGetVersion(version: *mut c_int);
        ncclGetUniqueId(id: *mut nc::ncclUniqueId);
        ncclCommInitRank(comm: *mut nc::ncclComm_t, size: c_int, id: nc::ncclUniqueId, rank: c_int);
        ncclCommDestroy(comm: nc::ncclComm_t);
        ncclCommGetAsyncError(comm: nc::ncclComm_t, status: *mut nc::ncclResult_t);
        ncclAllGather(
            send: *const c_void, receive: *mut c_void, sent: usize, dtype: nc::ncclDataType_t,
            comm: nc::ncclComm_t, stream: nc::cudaStream_t
        );
        ncclReduceScatter(
            send: *const c_void, receive: *mut c_void, received: usize, dtype: nc::ncclDataType_t,
            operation: nc::ncclRedOp_t, comm: nc::ncclComm_t, stream: nc::cudaStream_t
        );
        ncclAllReduce(
            send: *const c_void, receive: *mut c_void, count: usize, dtype: nc::ncclDataType_t,
            operation: nc::ncclRedOp_t, comm: nc::ncclComm_t, stream: nc::cudaStream_t
        );
    }
    raw {
        ncclGetErrorString(c_int) -> *const c_char;
        ncclGetLastError(nc::ncclComm_t) -> *const c_char;
    }
}

impl Nccl {
    fn explain(&self, status: c_int) -> String {
        // SAFETY: both strings are static, and the last error is the process's, whatever the communicator.
        let (meaning, detail) = unsafe {
            (text((self.ncclGetErrorString)(status)), text((self.ncclGetLastError)(std::ptr::null_mut())))
        };
        format!("{meaning} {detail}").trim().to_owned()
    }
}
