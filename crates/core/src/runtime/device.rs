//! One device.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, OnceLock};
use std::{fmt, ptr};

use crate::process::PerProcess;
use crate::runtime::allocator::Cache;
use crate::runtime::deferred::Deferred;
use crate::runtime::stream::StreamPool;
use crate::{Abilities, Backend, DeviceType, Error, Properties, Result, backend};

/// One device of one backend. It parses from, and prints as, a name such as `"cpu"` or `"cuda:1"`.
/// A name without a number is the calling thread's current device of that type.
#[derive(Clone, Copy)]
pub struct Device(pub(crate) &'static DeviceState);

pub(crate) struct DeviceState {
    kind: DeviceType,
    index: u32,
    pub memory: PerProcess<Mutex<Cache>>,
    pub pinned: PerProcess<Mutex<Cache>>,
    pub deferred: PerProcess<Deferred>,
    pub pool: StreamPool,
    /// Set if one of its streams went on after waiting for another backend's work that failed.
    pub taint: OnceLock<Error>,
}

impl DeviceState {
    pub fn new(kind: DeviceType, index: u32) -> Self {
        Self {
            kind,
            index,
            memory: PerProcess::new(),
            pinned: PerProcess::new(),
            deferred: PerProcess::new(),
            pool: StreamPool::default(),
            taint: OnceLock::new(),
        }
    }
}

impl Device {
    /// The host.
    #[inline]
    pub fn cpu() -> Self {
        static CPU: LazyLock<Device> =
            LazyLock::new(|| DeviceType::host().device(0).expect("there is one host"));
        *CPU
    }

    /// Its backend.
    pub fn device_type(self) -> DeviceType {
        self.0.kind
    }

    /// Its number among its backend's devices, in this process.
    pub fn index(self) -> u32 {
        self.0.index
    }

    /// Whether this is the host.
    #[inline]
    pub fn is_host(self) -> bool {
        self.0.kind.is_host()
    }

    /// Its name, identity and sizes.
    pub fn properties(self) -> Result<&'static Properties> {
        let all = self.0.kind.all_properties()?;
        all.get(self.0.index as usize).ok_or_else(|| self.0.kind.no_such(self.0.index, all.len()))
    }

    /// Blocks until all the work that this process has given the device is finished.
    pub fn synchronize(self) -> Result<()> {
        let driver = self.driver()?;
        if self.can(Abilities::STREAMS) {
            driver.synchronize(self.index())?;
        }
        self.check_untainted()
    }

    /// Ask only after a real wait: a tainted device still runs, though errors stand for one that
    /// does not.
    pub(crate) fn check_untainted(self) -> Result<()> {
        self.0.taint.get().cloned().map_or(Ok(()), Err)
    }

    /// The answer to a query. Work that has ended on a tainted device has not finished.
    pub(crate) fn unless_tainted(self, is_done: bool) -> Result<bool> {
        if is_done { self.check_untainted().map(|()| true) } else { Ok(false) }
    }

    #[doc(hidden)]
    pub fn can(self, ability: Abilities) -> bool {
        self.0.kind.abilities().contains(ability)
    }

    /// The backend, if this process may call its driver.
    #[doc(hidden)]
    #[inline]
    pub fn driver(self) -> Result<&'static dyn Backend> {
        self.0.kind.driver()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

/// Arbitrary between backends, and by number within one.
impl Ord for Device {
    fn cmp(&self, other: &Self) -> Ordering {
        ptr::from_ref(self.0).cmp(&ptr::from_ref(other.0))
    }
}

impl PartialOrd for Device {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self.0, state);
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_host() {
            true => write!(f, "{}", self.0.kind),
            false => write!(f, "{}:{}", self.0.kind, self.0.index),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let Some((kind, index)) = name.split_once(':') else {
            return backend(name)?.current_device();
        };
        let index = index.parse().map_err(|_| {
            Error::Device(format!("{name:?} is no device; write a type and a number, as {kind}:0"))
        })?;
        backend(kind)?.device(index)
    }
}
