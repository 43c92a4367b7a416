//! Lists this machine's GPUs, and checks whether they can be used.

use std::ffi::c_int;
use std::fmt;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUresult};

use crate::api::{self, Driver, LibraryInfo, out_param, text};
use crate::{Architecture, Card};

/// One GPU, among those that `CUDA_VISIBLE_DEVICES` leaves visible.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    pub ordinal: usize,
    pub name: String,
    pub architecture: Architecture,
    pub total_bytes: usize,
    pub(crate) device: CUdevice,
}

impl fmt::Display for GpuInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gibibytes = self.total_bytes as f64 / f64::from(1 << 30);
        write!(f, "{} (sm_{}, {gibibytes:.0} GiB)", self.name, self.architecture.capability)
    }
}

/// Lists the visible GPUs, which may be none. It fails if there is one whose driver does not work.
pub fn visible_gpus() -> Result<Vec<GpuInfo>> {
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.is_empty() || list == "-1");
    if hidden {
        return Ok(Vec::new());
    }
    match api::driver().and_then(|driver| list(&driver.api)) {
        Err(_) if !has_device_file() => Ok(Vec::new()),
        listed => listed.context(
            "this machine has an NVIDIA GPU, but its driver cannot be used (see what `nvidia-smi` says, or pass \
             --device cpu)",
        ),
    }
}

/// A container that was given no GPU has none of these files, though it sees the host's in `/proc`.
fn has_device_file() -> bool {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    std::fs::read_dir("/dev")
        .into_iter()
        .flatten()
        .flatten()
        .any(|file| file.file_name().to_str().is_some_and(is_gpu))
}

fn list(driver: &Driver) -> Result<Vec<GpuInfo>> {
    // SAFETY: each call writes through the pointer that it is given, the name within the stated room.
    unsafe {
        match (driver.cuInit)(0) {
            status if status == CUresult::CUDA_ERROR_NO_DEVICE as c_int => return Ok(Vec::new()),
            status => driver.check("cuInit", status)?,
        }
        let info = |ordinal| {
            let device = out_param(|device| driver.cuDeviceGet(device, ordinal))?;
            let get = |attribute| out_param(|value| driver.cuDeviceGetAttribute(value, attribute, device));
            let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let mut name = [0; 256];
            driver.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
            Ok(GpuInfo {
                ordinal: ordinal as usize,
                name: text(name.as_ptr()),
                architecture: Architecture {
                    capability: (10 * major + minor) as usize,
                    multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                },
                total_bytes: out_param(|bytes| driver.cuDeviceTotalMem_v2(bytes, device))?,
                device,
            })
        };
        (0..out_param(|count| driver.cuDeviceGetCount(count))?).map(info).collect()
    }
}

impl GpuInfo {
    /// Returns `None` for a card whose speed is not known.
    pub fn card(&self) -> Option<&'static Card> {
        Card::recognise(&self.name, self.architecture)
    }

    /// Checks all that can be checked without opening the GPU. `in_group` adds NCCL.
    pub fn ensure_usable(&self, in_group: bool) -> Result<()> {
        let ordinal = self.ordinal;
        ensure!(
            self.architecture.capability >= 80,
            "GPU {ordinal}, {self}, is older than Ampere; choose others with --gpu_ids, or pass --device cpu"
        );
        libraries(in_group).into_iter().try_for_each(|library| library.map(drop))
    }
}

/// Loads the driver, NVRTC, cuBLASLt, cuDNN and perhaps NCCL. The list ends at the first that cannot be used.
pub fn libraries(with_nccl: bool) -> Vec<Result<LibraryInfo>> {
    let mut found = Vec::new();
    let mut load = || {
        let driver = api::driver()?;
        found.push(Ok(driver.info.clone()));
        let toolkit = api::toolkit(driver.version)?;
        found.extend(
            [&toolkit.nvrtc.info, &toolkit.cublas.info, &toolkit.cudnn.info].map(|info| Ok(info.clone())),
        );
        if with_nccl {
            found.push(Ok(api::nccl(toolkit)?.info.clone()));
        }
        Ok(())
    };
    let failure = load().err();
    found.extend(failure.map(Err));
    found
}
