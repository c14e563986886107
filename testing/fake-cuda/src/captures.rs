//! Capturing a graph, as far as what ruins one. Work on a capturing stream still runs, and no graph
//! is made.

use std::collections::BTreeMap;
use std::sync::Mutex;

use tensorferry_core::process::locked;

use crate::calls::{
    CAPTURED_EVENT, ILLEGAL_STATE, INVALID_VALUE, Outcome, STREAM_CAPTURE_INVALIDATED,
    STREAM_CAPTURE_UNSUPPORTED, exports, give, require,
};
use crate::contexts::current;
use crate::streams::{lane, new_handle};

struct Capture {
    id: usize,
    is_valid: bool,
}

/// By device and stream.
static CAPTURES: Mutex<BTreeMap<(u32, usize), Capture>> = Mutex::new(BTreeMap::new());

/// Waiting for a capturing stream or its context, or asking about it, fails and ruins the capture:
/// on any thread, and in any capture mode. `None` is every stream.
pub fn check_none_on(stream: Option<usize>) -> Outcome {
    let (device, mut outcome) = (current()?.ordinal, Ok(()));
    for (key, capture) in locked(&CAPTURES).iter_mut() {
        if *key == (device, stream.unwrap_or(key.1)) {
            (capture.is_valid, outcome) = (false, Err(STREAM_CAPTURE_UNSUPPORTED));
        }
    }
    outcome
}

/// The capture that a stream is in.
pub fn of(stream: usize) -> Outcome<Option<usize>> {
    Ok(locked(&CAPTURES).get(&(current()?.ordinal, stream)).map(|capture| capture.id))
}

/// Asking about an event that was recorded in a capture fails, and ruins that if it has not ended.
pub fn refuse_event(id: usize) -> Outcome {
    let mut captures = locked(&CAPTURES);
    let capture = captures.values_mut().find(|capture| capture.id == id).ok_or(INVALID_VALUE)?;
    capture.is_valid = false;
    Err(CAPTURED_EVENT)
}

exports!(
    fn cuStreamBeginCapture_v2(stream: usize, _mode: u32) {
        lane(stream)?;
        let capture = Capture { id: new_handle(), is_valid: true };
        let earlier = locked(&CAPTURES).insert((current()?.ordinal, stream), capture);
        require(earlier.is_none(), ILLEGAL_STATE)
    }

    fn cuStreamIsCapturing(stream: usize, status: &mut u32) {
        lane(stream)?;
        give(status, of(stream)?.is_some().into())
    }

    fn cuStreamEndCapture(stream: usize, graph: &mut usize) {
        let capture = locked(&CAPTURES).remove(&(current()?.ordinal, stream));
        require(capture.ok_or(ILLEGAL_STATE)?.is_valid, STREAM_CAPTURE_INVALIDATED)?;
        give(graph, new_handle())
    }
);
