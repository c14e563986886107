//! What every call goes through, and the `fake_cuda_*` functions that watch and steer that.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::sync::Mutex;

use tensorferry_core::process::{PerProcess, locked};

pub type Outcome<T = ()> = Result<T, i32>;

macro_rules! codes {
    ($($name:ident = $code:literal,)*) => {
        $(pub const $name: i32 = $code;)*
        const NAMES: &[(i32, &str)] =
            &[$(($code, concat!("CUDA_ERROR_", stringify!($name), "\0"))),*];
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    CAPTURED_EVENT = 907,
}

/// Exports functions whose bodies give an [`Outcome`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::calls::enter(stringify!($name), || $body).err().unwrap_or(0)
        })*
    };
}

pub(crate) use exports;

#[derive(Default)]
struct Record {
    calls: u64,
    next_failure: Option<i32>,
}

/// By the function's name in the header, which has no `_v2`.
static RECORDS: PerProcess<Mutex<HashMap<&'static str, Record>>> = PerProcess::new();

thread_local! {
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn enter(name: &'static str, body: impl FnOnce() -> Outcome) -> Outcome {
    if IN_CALLBACK.get() {
        undefined(format!("{name} was called from a stream's callback"));
    }
    let failure = {
        let mut records = locked(RECORDS.get());
        let record = records.entry(name.trim_end_matches("_v2")).or_default();
        record.calls += 1;
        record.next_failure.take()
    };
    require(!is_odd("stub"), STUB_LIBRARY)?;
    failure.map_or_else(body, Err)
}

pub fn is_odd(oddity: &str) -> bool {
    static ODDITIES: PerProcess<std::sync::OnceLock<String>> = PerProcess::new();
    let all = ODDITIES.get().get_or_init(|| std::env::var("FAKE_CUDA").unwrap_or_default());
    all.split_whitespace().any(|it| it == oddity)
}

pub fn require(holds: bool, code: i32) -> Outcome {
    if holds { Ok(()) } else { Err(code) }
}

pub fn undefined(what: impl Display) -> ! {
    eprintln!("fake CUDA: undefined behaviour: {what}");
    std::process::abort()
}

/// Ends a function that has one result.
pub fn give<T>(place: &mut T, value: T) -> Outcome {
    *place = value;
    Ok(())
}

pub fn give_text(place: *mut u8, room: usize, text: &str) -> Outcome {
    require(text.len() < room, INVALID_VALUE)?;
    // SAFETY: the caller has that much room.
    unsafe { place.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

exports!(
    fn cuGetErrorName(code: i32, name: &mut *const u8) {
        let known = NAMES.iter().find(|it| it.0 == code);
        *name = known.map_or(std::ptr::null(), |it| it.1.as_ptr());
        require(known.is_some(), INVALID_VALUE)
    }
);

/// How often this process has called the functions whose names start with `prefix`.
///
/// # Safety
/// `prefix` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn fake_cuda_calls(prefix: *const c_char) -> u64 {
    // SAFETY: the caller vouches for the string.
    let prefix = unsafe { CStr::from_ptr(prefix) }.to_string_lossy();
    let records = locked(RECORDS.get());
    records.iter().filter(|(name, _)| name.starts_with(&*prefix)).map(|(_, it)| it.calls).sum()
}

/// Makes a function's next call do nothing, and return `code`.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn fake_cuda_fail_next(name: *const c_char, code: i32) {
    // SAFETY: the caller vouches for the string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    locked(RECORDS.get()).entry(name.leak()).or_default().next_failure = Some(code);
}
