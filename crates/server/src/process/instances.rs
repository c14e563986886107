//! From a config's instance groups to the workers that it needs.

use std::thread;

use tensorferry::{DeviceType, backend, backends};
use tensorferry_protocol::config::{Config, Remark};
use tensorferry_protocol::schema::ModelInstanceGroup;
use tensorferry_protocol::schema::model_instance_group::Kind;

use crate::base::Options;

/// The model's parameter that names the backend of its devices.
const DEVICE_TYPE: &str = "DEVICE_TYPE";

/// A model that never asked for a device takes `GPU` to mean this, as it does under Triton.
const DEFAULT_BACKEND: &str = "cuda";

/// What one worker of a model runs as, and on which device.
#[derive(Clone)]
pub struct Instance {
    pub name: String,
    /// As the model is told: `CPU`, `GPU` or `MODEL`.
    pub kind: &'static str,
    /// The backend's name and the device's number, for a `GPU` instance.
    pub device: Option<(&'static str, i32)>,
    /// Its group named no kind.
    pub is_device_optional: bool,
    /// The size for its libraries' thread pools, if they must not take every core that they see.
    pub threads: Option<usize>,
}

impl Instance {
    /// Whether a worker of one could serve as the other.
    pub fn is_placed_like(&self, other: &Self) -> bool {
        (self.kind, self.device) == (other.kind, other.device)
    }
}

/// Settles each group's kind and devices in `config`, and lists the instances.
pub fn place(config: &mut Config, options: &Options) -> Result<Vec<Instance>, Remark> {
    let named = config.parameter(DEVICE_TYPE).or(options.device_type.as_deref());
    let (mut groups, mut instances) = (config.settings.instance_group.clone(), Vec::new());
    for group in &mut groups {
        let is_device_optional = group.kind() == Kind::Auto;
        let backend = settle(group, named).map_err(|cause| {
            config.remark(&["instance_group", group.kind().as_str_name()], cause)
        })?;
        let devices = match backend {
            Some(backend) => {
                group.gpus.iter().map(|&index| Some((backend.name(), index))).collect()
            }
            None => vec![None],
        };
        let kind = group.kind().as_str_name().trim_start_matches("KIND_");
        if options.dev {
            group.count = 1;
        }
        for index in 0..group.count {
            let name = || format!("{}_{index}", group.name);
            instances.extend(devices.iter().map(|&device| Instance {
                name: name(),
                kind,
                device,
                is_device_optional,
                threads: None,
            }));
        }
    }
    config.settings.instance_group = groups;
    let threads = share_of_cores(instances.len());
    instances.iter_mut().for_each(|instance| instance.threads = threads);
    Ok(instances)
}

/// Libraries count the machine's cores, and know neither of a container's quota nor of each other.
/// `None` if one instance may use them all.
fn share_of_cores(instances: usize) -> Option<usize> {
    let allowed = thread::available_parallelism().ok()?.get();
    let visible = rustix::thread::sched_getaffinity(None).ok()?.count() as usize;
    Some((allowed / instances.max(1)).max(1)).filter(|&share| share < visible)
}

/// Returns the backend of a group that is on devices.
fn settle(
    group: &mut ModelInstanceGroup,
    named: Option<&str>,
) -> Result<Option<DeviceType>, String> {
    let has_devices = |it: &DeviceType| !it.is_host() && it.is_available();
    let found = match (group.kind(), named) {
        (Kind::Cpu | Kind::Model, _) => return Ok(None),
        (_, Some(name)) => Some(backend(name).map_err(|error| error.to_string())?),
        (Kind::Gpu, None) => backends().into_iter().find(|&it| !hardware(it).is_empty()),
        (Kind::Auto, None) => backend(DEFAULT_BACKEND).ok(),
    };
    let count = found.filter(has_devices).map_or(0, |it| it.device_count() as i32);
    let absent = group.gpus.iter().find(|index| !(0..count).contains(index));
    if group.kind() == Kind::Auto && (count == 0 || absent.is_some()) {
        group.set_kind(Kind::Cpu);
        group.gpus.clear();
        return Ok(None);
    }
    let name = &group.name;
    let Some(backend) = found.filter(|_| count > 0) else {
        let why = match found {
            Some(backend) => backend.devices().err().map(|error| format!(" ({error})")),
            None => backends().into_iter().find(has_devices).map(|it| {
                let name = it.name();
                format!(" ({name} has only a software device, which needs --device-type={name})")
            }),
        };
        return Err(format!(
            "instance group {name} has kind KIND_GPU but no GPUs are available{}; \
             `tensorferry devices` says why",
            why.unwrap_or_default()
        ));
    };
    if let Some(index) = absent {
        return Err(format!(
            "instance group {name} specifies invalid or unsupported gpu id {index}: {} has {count}",
            backend.name()
        ));
    }
    let usable = if named.is_some() { (0..count).collect() } else { hardware(backend) };
    if let Some(index) = group.gpus.iter().find(|index| !usable.contains(index)) {
        let backend = backend.name();
        return Err(format!(
            "instance group {name} specifies gpu id {index}, a software device, which needs \
             --device-type={backend}"
        ));
    }
    group.set_kind(Kind::Gpu);
    if group.gpus.is_empty() {
        group.gpus = usable;
    }
    Ok(Some(backend))
}

/// The numbers of a backend's devices, less those that the host's processor emulates.
fn hardware(backend: DeviceType) -> Vec<i32> {
    let devices = backend.devices().unwrap_or_default().into_iter();
    let real =
        devices.filter(|it| !it.is_host() && !it.properties().is_ok_and(|it| it.is_software));
    real.map(|it| it.index() as i32).collect()
}
