//! Matrix multiplication (GEMM) through cuBLASLt.
//!
//! cuBLASLt is column-major, so it sees each of our matrices transposed. It is therefore asked for outᵀ = bᵀ · aᵀ:
//! its A is our `b`, and its B is our `a`, each with our own transpose flag.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::{fmt, ptr};

use anyhow::Result;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasLtEpilogue_t, cudaDataType_t};
use kernels::{ALIGNMENT, Dtype, Matmul, Tensor};

use crate::api::{CublasLt, out_param};
use crate::memory::pointer;
use crate::stream::Stream;

/// The workspace has the size that NVIDIA recommends from Hopper on.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;
/// Ragged data never stops bringing new shapes, so the cache is bounded. Planning again takes microseconds.
const MAX_PLANS: usize = 1 << 15;

/// One GEMM, or a batch of them with the same shape.
#[derive(Clone, Copy)]
pub(crate) struct Gemm<'a> {
    /// The first of the batch.
    pub(crate) op: Matmul<'a>,
    pub(crate) batch: Batch,
}

/// A step counts the elements from one matrix of the batch to the next. The addend has the output's.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) count: usize,
    pub(crate) a_step: usize,
    pub(crate) b_step: usize,
    pub(crate) out_step: usize,
}

impl<'a> From<Matmul<'a>> for Gemm<'a> {
    fn from(op: Matmul<'a>) -> Self {
        Self { op, batch: Batch { count: 1, a_step: 0, b_step: 0, out_step: 0 } }
    }
}

impl Gemm<'_> {
    pub(crate) fn flops(&self) -> f64 {
        let (m, n, k) = self.op.dimensions();
        [2, self.batch.count, m, n, k].map(|factor| factor as f64).iter().product()
    }
}

impl fmt::Display for Gemm<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (m, n, k) = self.op.dimensions();
        match self.batch.count {
            1 => write!(f, "{m} x {n} x {k}"),
            count => write!(f, "{count} x {m} x {n} x {k}"),
        }
    }
}

pub(crate) struct Cublas {
    api: &'static CublasLt,
    /// The handle is never destroyed. That would wait for the GPU, which never ends after a failed collective.
    handle: sys::cublasLtHandle_t,
    stream: Stream,
    workspace: Tensor,
    tf32: bool,
    /// The plans made so far. An entry is `None` where cuBLASLt has no algorithm.
    plans: RefCell<HashMap<Problem, Option<Plan>>>,
}

/// Everything that decides the algorithm.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    /// cuBLASLt's A, B, C and D.
    operands: [Operand; 4],
    transposed: [bool; 2],
    batch_count: usize,
    bias_alignment: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Operand {
    shape: (usize, usize),
    stride: usize,
    batch_step: usize,
    dtype: Dtype,
    alignment: u32,
}

struct Plan {
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 4],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// A handle, with the function that destroys it.
struct Owned<T: Copy> {
    api: &'static CublasLt,
    raw: T,
    destroy: unsafe fn(&CublasLt, T) -> Result<()>,
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: queued GEMMs do not refer to descriptors.
        _ = unsafe { (self.destroy)(self.api, self.raw) };
    }
}

/// Returns the alignment that all matrices of a batch have.
fn alignment(tensor: &Tensor, batch_step: usize) -> u32 {
    1 << (tensor.address() | (batch_step * tensor.dtype().bytes()) | ALIGNMENT).trailing_zeros()
}

impl Cublas {
    pub(crate) fn new(api: &'static CublasLt, stream: Stream, workspace: Tensor, tf32: bool) -> Result<Self> {
        // SAFETY: the call writes the handle.
        let handle = unsafe { out_param(|handle| api.cublasLtCreate(handle)) }?;
        Ok(Self { api, handle, stream, workspace, tf32, plans: RefCell::default() })
    }

    /// Queues the GEMM, or returns false if cuBLASLt refuses it.
    pub(crate) fn gemm(&self, Gemm { op, batch }: Gemm) -> Result<bool> {
        let tensors = [op.b, op.a, op.addend.unwrap_or(op.out), op.out];
        let steps = [batch.b_step, batch.a_step, batch.out_step, batch.out_step];
        let operand = |index: usize| {
            let (t, batch_step) = (tensors[index], if batch.count > 1 { steps[index] } else { 0 });
            let alignment = alignment(t, batch_step);
            Operand { shape: t.shape(), stride: t.stride(), batch_step, dtype: t.dtype(), alignment }
        };
        let problem = Problem {
            operands: std::array::from_fn(operand),
            batch_count: batch.count,
            transposed: [op.transpose_b, op.transpose_a],
            bias_alignment: op.bias.map(|bias| alignment(bias, 0)),
        };
        let mut plans = self.plans.borrow_mut();
        if plans.len() > MAX_PLANS {
            plans.clear();
        }
        let plan = match plans.entry(problem) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.plan(problem, op.bias)?),
        };
        let Some(Plan { operation, layouts, algorithm }) = plan else { return Ok(false) };
        if let Some(bias) = op.bias {
            self.set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer(bias))?;
        }
        let ([a, b, c, d], layouts) = (tensors.map(pointer), layouts.each_ref().map(|layout| layout.raw));
        let (alpha, beta) = (op.scale, f32::from(op.addend.is_some()));
        // SAFETY: the layouts describe these tensors, and the two factors are read before the call returns.
        let outcome = unsafe {
            self.api.cublasLtMatmul(
                self.handle,
                operation.raw,
                ptr::from_ref(&alpha).cast(),
                a,
                layouts[0],
                b,
                layouts[1],
                ptr::from_ref(&beta).cast(),
                c,
                layouts[2],
                d,
                layouts[3],
                algorithm,
                pointer(&self.workspace),
                self.workspace.bytes(),
                self.stream.raw.cast(),
            )
        };
        match outcome {
            // An algorithm that the heuristic offered may still be refused, and then nothing has been queued.
            Err(error) if CublasLt::is_refusal(&error) => {
                *plan = None;
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn plan(&self, problem: Problem, bias: Option<&Tensor>) -> Result<Option<Plan>> {
        let (api, operation) = (self.api, self.operation(problem, bias)?);
        let [a, b, c, d] = problem.operands.map(|operand| self.layout(operand, problem.batch_count));
        let (layouts, preference) = ([a?, b?, c?, d?], self.preference(problem)?);
        let ([a, b, c, d], mut found) = (layouts.each_ref().map(|layout| layout.raw), 0);
        // SAFETY: there is room for the one result asked for, and all zeros is a valid result.
        let (outcome, best) = unsafe {
            let (handle, mut best) = (self.handle, std::mem::zeroed());
            let outcome = api.cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation.raw,
                a,
                b,
                c,
                d,
                preference.raw,
                1,
                &mut best,
                &mut found,
            );
            (outcome, best)
        };
        match outcome {
            Err(error) if CublasLt::is_refusal(&error) => Ok(None),
            outcome => {
                outcome.map(|()| (found > 0).then_some(Plan { operation, layouts, algorithm: best.algo }))
            }
        }
    }

    fn operation(&self, problem: Problem, bias: Option<&Tensor>) -> Result<Owned<sys::cublasLtMatmulDesc_t>> {
        let compute = match self.tf32 && problem.operands[0].dtype == Dtype::F32 {
            true => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            false => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let api = self.api;
        // SAFETY: the call writes the descriptor.
        let raw =
            unsafe { out_param(|to| api.cublasLtMatmulDescCreate(to, compute, cudaDataType_t::CUDA_R_32F)) }?;
        let operation = Owned { api, raw, destroy: CublasLt::cublasLtMatmulDescDestroy };
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        self.set(&operation, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(problem.transposed[0]))?;
        self.set(&operation, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(problem.transposed[1]))?;
        if let Some(bias) = bias {
            self.set(&operation, CUBLASLT_MATMUL_DESC_EPILOGUE, cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS)?;
            self.set(&operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer(bias))?;
        }
        Ok(operation)
    }

    fn set<T>(
        &self,
        operation: &Owned<sys::cublasLtMatmulDesc_t>,
        name: sys::cublasLtMatmulDescAttributes_t,
        value: T,
    ) -> Result<()> {
        // SAFETY: cuBLASLt checks the size against the attribute's.
        unsafe {
            self.api.cublasLtMatmulDescSetAttribute(
                operation.raw,
                name,
                ptr::from_ref(&value).cast(),
                size_of::<T>(),
            )
        }
    }

    fn layout(
        &self,
        Operand { shape: (rows, cols), stride, batch_step, dtype, .. }: Operand,
        batch_count: usize,
    ) -> Result<Owned<sys::cublasLtMatrixLayout_t>> {
        let api = self.api;
        let dtype =
            if dtype == Dtype::Bf16 { cudaDataType_t::CUDA_R_16BF } else { cudaDataType_t::CUDA_R_32F };
        // SAFETY: the call writes the descriptor.
        let raw = unsafe {
            out_param(|to| api.cublasLtMatrixLayoutCreate(to, dtype, cols as u64, rows as u64, stride as i64))
        }?;
        let layout = Owned { api, raw, destroy: CublasLt::cublasLtMatrixLayoutDestroy };
        // SAFETY: cuBLASLt checks the size against the attribute's.
        let set = |name, value: &[u8]| unsafe {
            api.cublasLtMatrixLayoutSetAttribute(raw, name, value.as_ptr().cast(), value.len())
        };
        if batch_count > 1 {
            set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &(batch_count as i32).to_ne_bytes())?;
            set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &(batch_step as i64).to_ne_bytes())?;
        }
        Ok(layout)
    }

    fn preference(&self, problem: Problem) -> Result<Owned<sys::cublasLtMatmulPreference_t>> {
        let api = self.api;
        // SAFETY: the call writes the descriptor.
        let raw = unsafe { out_param(|to| api.cublasLtMatmulPreferenceCreate(to)) }?;
        let preference = Owned { api, raw, destroy: CublasLt::cublasLtMatmulPreferenceDestroy };
        // SAFETY: cuBLASLt checks the size against the attribute's.
        let set = |name, value: &[u8]| unsafe {
            api.cublasLtMatmulPreferenceSetAttribute(raw, name, value.as_ptr().cast(), value.len())
        };
        set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(self.workspace.bytes() as u64).to_ne_bytes())?;
        // The partial sums of a split-K GEMM stay in fp32.
        let schemes = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes.to_ne_bytes())?;
        let alignments = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        for (name, operand) in alignments.into_iter().zip(problem.operands) {
            set(name, &operand.alignment.to_ne_bytes())?;
        }
        Ok(preference)
    }
}
