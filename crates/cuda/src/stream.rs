//! A GPU's context, its streams, and the events that order them.

use std::ffi::c_int;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::sys::{CUcontext, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use crate::GpuInfo;
use crate::api::{Driver, out_param};

/// A GPU's primary context, which is the one that NVIDIA's libraries use. It lasts as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    raw: CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}

impl Context {
    pub(crate) fn open(driver: &'static Driver, info: &GpuInfo) -> Result<Self> {
        // SAFETY: the call writes the context.
        let raw = unsafe { out_param(|context| driver.cuDevicePrimaryCtxRetain(context, info.device)) }?;
        let context = Self { driver, raw };
        context.enter().map(|()| context)
    }

    /// Makes this the calling thread's GPU.
    pub(crate) fn enter(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { self.driver.cuCtxSetCurrent(self.raw) }
    }

    pub(crate) fn free_bytes(self) -> Result<usize> {
        // SAFETY: the call writes both numbers.
        unsafe { out_param(|free| self.driver.cuMemGetInfo_v2(free, &mut 0)) }
    }

    /// Creates a stream. The blocks of a `high_priority` one are scheduled before other streams'.
    pub(crate) fn stream(self, high_priority: bool) -> Result<Stream> {
        let (driver, mut least, mut greatest) = (self.driver, 0, 0);
        // SAFETY: the calls write through the pointers that they are given.
        let raw = unsafe {
            driver.cuCtxGetStreamPriorityRange(&mut least, &mut greatest)?;
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING;
            let priority = if high_priority { greatest } else { least };
            out_param(|stream| driver.cuStreamCreateWithPriority(stream, flags as u32, priority))?
        };
        Ok(Stream { driver, raw })
    }
}

/// A queue of work that runs in order. A stream lasts as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: CUstream,
}

impl Stream {
    /// Records an event at the end of what has been queued so far.
    pub(crate) fn record_event(self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Records an event that also takes the time, which costs the GPU a microsecond or two.
    pub(crate) fn record_timed_event(self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record(self, flags: CUevent_flags) -> Result<Event> {
        let driver = self.driver;
        // SAFETY: the first call writes the event that the second is given.
        unsafe {
            let event = Event { driver, raw: out_param(|event| driver.cuEventCreate(event, flags as u32))? };
            driver.cuEventRecord(event.raw, self.raw).map(|()| event)
        }
    }

    /// Holds back later work until `event`. The host does not wait.
    pub(crate) fn wait_event(self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { self.driver.cuStreamWaitEvent(self.raw, event.raw, 0) }
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.driver.cuStreamSynchronize(self.raw) }
    }
}

pub(crate) struct Event {
    driver: &'static Driver,
    raw: CUevent,
}

// SAFETY: the driver's calls are thread-safe, and an event is recorded only once, before it is shared.
unsafe impl Send for Event {}
// SAFETY: a shared event is only queried and waited for, which the driver allows from any thread.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (self.driver.cuEventQuery)(self.raw) } {
            status if status == CUresult::CUDA_ERROR_NOT_READY as c_int => Ok(false),
            status => self.driver.check("cuEventQuery", status).map(|()| true),
        }
    }

    /// Both events are timed ones, and complete.
    pub(crate) fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call writes the number.
        let status = unsafe { (self.driver.cuEventElapsedTime)(&mut milliseconds, earlier.raw, self.raw) };
        self.driver.check("cuEventElapsedTime", status)?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    /// Blocks the host until the event is complete.
    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.driver.cuEventSynchronize(self.raw) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps an event that is still waited for until it is complete.
        _ = unsafe { self.driver.cuEventDestroy_v2(self.raw) };
    }
}
