//! The backends of this process. One is never unregistered, so looking up takes no lock.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{LazyLock, OnceLock};

use crate::host::Host;
use crate::process::generation;
use crate::runtime::device::DeviceState;
use crate::runtime::worker::WorkerState;
use crate::{Abilities, Backend, Device, Error, Properties, Result};

const MAX_BACKENDS: usize = 256;
const MAX_DEVICES: u32 = 1024;

/// A backend that is linked into the program. `inventory::submit!` one, and it is registered.
pub struct BuiltIn(pub fn() -> Box<dyn Backend>);

inventory::collect!(BuiltIn);

pub(crate) struct Entry {
    backend: Box<dyn Backend>,
    abilities: Abilities,
    is_host: bool,
    /// The [`generation`] in which the driver started, or zero.
    started_in: AtomicU32,
    devices: OnceLock<&'static [DeviceState]>,
    properties: OnceLock<Vec<Properties>>,
    pub worker: WorkerState,
    /// How many of its streams are held back by a callback that waits for another backend.
    pub gates: AtomicUsize,
}

/// A registered backend: one type of device, such as `cpu` or `cuda`.
#[derive(Clone, Copy)]
pub struct DeviceType(pub(crate) &'static Entry);

static REGISTRY: LazyLock<[OnceLock<DeviceType>; MAX_BACKENDS]> = LazyLock::new(|| {
    let built_in = inventory::iter::<BuiltIn>.into_iter().map(|it| DeviceType::new(it.0(), false));
    let mut first = [DeviceType::host()].into_iter().chain(built_in);
    std::array::from_fn(|_| first.next().map_or_else(OnceLock::new, OnceLock::from))
});

static DISCOVERY: OnceLock<fn() -> String> = OnceLock::new();

/// Sets a function that registers the installed plug-ins, unless it has already, and describes
/// those that failed. It is called when the backends at hand do not answer a question.
pub fn set_discovery(discover: fn() -> String) {
    let _ = DISCOVERY.set(discover);
}

fn discover() -> String {
    DISCOVERY.get().map(|discover| discover()).unwrap_or_default()
}

/// The backends that are registered so far, the host first.
pub fn registered() -> impl Iterator<Item = DeviceType> {
    REGISTRY.iter().map_while(OnceLock::get).copied()
}

/// Every backend, available or not, the host first.
pub fn backends() -> Vec<DeviceType> {
    discover();
    registered().collect()
}

/// The backend of this name.
pub fn backend(name: &str) -> Result<DeviceType> {
    let find = || registered().find(|it| it.name() == name);
    if let Some(found) = find() {
        return Ok(found);
    }
    let failures = discover();
    find().ok_or_else(|| {
        let known: Vec<_> = registered().map(|it| it.name()).collect();
        let known = known.join(", ");
        Error::Device(format!("unknown device type {name:?}; the known ones are {known}{failures}"))
    })
}

/// Adds a backend under its own name, for the life of the process.
pub fn register_backend(backend: impl Backend) -> Result<DeviceType> {
    let name = backend.name();
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '_';
    if !(name.starts_with(|it: char| it.is_ascii_lowercase())
        && name.len() < 32
        && name.chars().all(is_plain))
    {
        return Err(Error::Invalid(format!(
            "a backend cannot be named {name:?}: use a lower-case letter, then up to 30 of those, \
             digits or underscores"
        )));
    }
    let new = DeviceType::new(Box::new(backend), false);
    for place in REGISTRY.iter() {
        match *place.get_or_init(|| new) {
            found if found == new => return Ok(new),
            found if found.name() == new.name() => {
                return Err(Error::Device(format!("a backend named {new} is registered already")));
            }
            _ => {}
        }
    }
    Err(Error::Device(format!("cannot register {new}: there are {MAX_BACKENDS} backends")))
}

impl DeviceType {
    fn new(backend: Box<dyn Backend>, is_host: bool) -> Self {
        Self(Box::leak(Box::new(Entry {
            abilities: backend.abilities(),
            backend,
            is_host,
            started_in: 0.into(),
            devices: OnceLock::new(),
            properties: OnceLock::new(),
            worker: WorkerState::default(),
            gates: 0.into(),
        })))
    }

    pub(crate) fn host() -> Self {
        static HOST: LazyLock<DeviceType> = LazyLock::new(|| DeviceType::new(Box::new(Host), true));
        *HOST
    }

    /// The name, as in `"cuda"`.
    pub fn name(self) -> &'static str {
        self.0.backend.name()
    }

    /// The optional parts that the backend implements.
    pub fn abilities(self) -> Abilities {
        self.0.abilities
    }

    /// Whether it has a device. [`devices`](Self::devices) says why not.
    pub fn is_available(self) -> bool {
        self.device_count() > 0
    }

    /// The number of devices: zero if the backend is unavailable.
    pub fn device_count(self) -> u32 {
        self.states().map_or(0, |states| states.len() as u32)
    }

    /// Its devices, or why it has none.
    pub fn devices(self) -> Result<Vec<Device>> {
        Ok(self.states()?.iter().map(Device).collect())
    }

    /// The device with this number.
    pub fn device(self, index: u32) -> Result<Device> {
        let states = self.states()?;
        states.get(index as usize).map(Device).ok_or_else(|| self.no_such(index, states.len()))
    }

    pub(crate) fn no_such(self, index: u32, count: usize) -> Error {
        Error::Device(format!("there is no {self}:{index}; the last one is {self}:{}", count - 1))
    }

    fn states(self) -> Result<&'static [DeviceState]> {
        if let Some(states) = self.0.devices.get() {
            return Ok(&states[..self.known_properties().map_or(states.len(), <[_]>::len)]);
        }
        let unavailable = |reason| Error::Device(format!("{self} is not available: {reason}"));
        match self.0.backend.device_count().map_err(|error| unavailable(error.to_string()))? {
            count @ 1..=MAX_DEVICES => Ok(self.0.devices.get_or_init(|| {
                Vec::from_iter((0..count).map(|index| DeviceState::new(self, index))).leak()
            })),
            count => Err(unavailable(format!("it has {count} devices"))),
        }
    }

    #[doc(hidden)]
    pub fn is_host(self) -> bool {
        self.0.is_host
    }

    /// The backend, for the methods that do not start its driver.
    #[doc(hidden)]
    pub fn backend(self) -> &'static dyn Backend {
        &*self.0.backend
    }

    /// Whether any of its devices has been named, and so could have a tensor.
    #[doc(hidden)]
    pub fn is_in_use(self) -> bool {
        self.0.devices.get().is_some()
    }

    /// Fails in a child that was forked after the driver had started. The driver's threads and
    /// locks did not come along, so a call could hang.
    #[doc(hidden)]
    pub fn check_not_forked(self) -> Result<()> {
        let started_in = self.0.started_in.load(Acquire);
        if started_in == 0 || started_in == generation() {
            return Ok(());
        }
        Err(Error::Device(format!(
            "cannot use {self} in this process: it was forked after its parent had started the \
             driver; use the spawn or forkserver start method, or the backend's Worker view"
        )))
    }

    /// Whether this very process has started the driver.
    #[inline]
    pub(crate) fn has_started(self) -> bool {
        self.0.started_in.load(Acquire) == generation()
    }

    #[inline]
    pub(crate) fn driver(self) -> Result<&'static dyn Backend> {
        if !self.0.is_host && !self.has_started() {
            self.start()?;
        }
        Ok(self.backend())
    }

    #[cold]
    fn start(self) -> Result<()> {
        self.check_not_forked()?;
        self.0.started_in.store(generation(), Release);
        // Children forked from now on cannot ask. A caller that needs the answer gets the error.
        let _ = self.all_properties();
        Ok(())
    }

    pub(crate) fn known_properties(self) -> Option<&'static [Properties]> {
        self.0.properties.get().map(Vec::as_slice)
    }

    pub(crate) fn all_properties(self) -> Result<&'static [Properties]> {
        if let Some(known) = self.known_properties() {
            return Ok(known);
        }
        let (count, driver) = (self.states()?.len() as u32, self.driver()?);
        // A worker may hide devices after its parent counted them. Once started, the driver knows.
        let first = driver.properties(0);
        let rest = (1..count.min(driver.device_count()?)).map(|index| driver.properties(index));
        let all = [first].into_iter().chain(rest).collect::<Result<_>>()?;
        Ok(self.0.properties.get_or_init(|| all))
    }
}

impl PartialEq for DeviceType {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for DeviceType {}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl fmt::Debug for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
