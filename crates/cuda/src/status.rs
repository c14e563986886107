//! The driver's result codes, and what to tell people about them.

use std::ffi::CStr;
use std::ptr;

use tensorferry_core::{Error, Result};

use crate::api::installed;
use crate::library::Failure;

pub const INVALID_VALUE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const NOT_INITIALIZED: i32 = 3;
const NOT_READY: i32 = 600;
pub const CAPTURE_IMPLICIT: i32 = 906;

fn advice(code: i32) -> &'static str {
    match code {
        // cuInit comes before every call whose failure is reported, so nothing else gives this.
        NOT_INITIALIZED => {
            "; CUDA cannot start in a process that was forked after its parent had used it (as \
             torch.cuda.is_available() does); use the spawn or forkserver start method"
        }
        4 => "; the process is exiting",
        34 => "; the toolkit's stub was loaded as the driver; take stubs/ off LD_LIBRARY_PATH",
        46 => "; the GPU may be in exclusive mode, which lets only one process use it",
        100 => "; there is no GPU, or CUDA_VISIBLE_DEVICES hides them all",
        214 | 700 | 702 | 710 | 714..=719 => {
            "; earlier work on the GPU failed, and this process cannot use it again"
        }
        803 | 804 => "; the driver's library does not match its kernel module",
        900..=908 => "; a CUDA graph is being captured",
        _ => "",
    }
}

fn name(code: i32) -> Option<&'static str> {
    let mut name = ptr::null();
    // SAFETY: the driver writes null, or a string that it keeps for good.
    unsafe {
        installed()?.cuGetErrorName(code, &mut name).ok()?;
        CStr::from_ptr(name.as_ref()?).to_str().ok()
    }
}

impl From<Failure> for Error {
    fn from(Failure { call, code }: Failure) -> Self {
        let (call, name) = (call.trim_end_matches("_v2"), name(code).unwrap_or("a CUDA error"));
        let text = format!("{call} failed with {name} ({code}){}", advice(code));
        if code == OUT_OF_MEMORY { Self::OutOfMemory(text) } else { Self::Device(text) }
    }
}

/// What a stream tells its callback. The driver may not be asked there, even for a name.
pub fn outcome_of_stream(code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::Device(format!("a stream met a CUDA error ({code}){}", advice(code)))),
    }
}

/// The answer to a query.
pub fn is_ready(answer: Result<(), Failure>) -> Result<bool, Failure> {
    match answer {
        Err(Failure { code: NOT_READY, .. }) => Ok(false),
        answer => answer.map(|()| true),
    }
}
