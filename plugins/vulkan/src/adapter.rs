//! What a physical device is and allows, learnt without opening it.

use std::ffi::CStr;

use ash::vk::{self, MemoryPropertyFlags, PhysicalDeviceType};
use ash::{ext, khr};
use tensorferry::vendor::Properties;
use uuid::Uuid;

use crate::buffer::{OPAQUE_FD, USAGE};

const RANKS: [PhysicalDeviceType; 4] = [
    PhysicalDeviceType::DISCRETE_GPU,
    PhysicalDeviceType::INTEGRATED_GPU,
    PhysicalDeviceType::VIRTUAL_GPU,
    PhysicalDeviceType::OTHER,
];

pub struct Adapter {
    pub physical: vk::PhysicalDevice,
    pub properties: Properties,
    /// Lower for kinds of device that are usually faster.
    pub rank: usize,
    pub queue_family: u32,
    pub largest_buffer: u64,
    pub most_allocations: u32,
    /// The specification leaves a descriptor with its caller when an import fails. Lavapipe closes
    /// it even so.
    pub closes_refused_descriptors: bool,
    memory: vk::PhysicalDeviceMemoryProperties,
}

impl Adapter {
    /// Describes a device, with a UUID that none of `others` has, or says what it lacks.
    pub fn describe(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        others: &[Self],
    ) -> Result<Self, String> {
        // SAFETY: the device is the instance's, and Vulkan 1.0 has all of these.
        let (basics, memory, families, extensions) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_memory_properties(physical),
                instance.get_physical_device_queue_family_properties(physical),
                instance.enumerate_device_extension_properties(physical).unwrap_or_default(),
            )
        };
        let name = basics.device_name_as_c_str().unwrap_or_default().to_string_lossy();
        let has = |name: &CStr| {
            extensions.iter().any(|it| it.extension_name_as_c_str().is_ok_and(|it| it == name))
        };
        if basics.api_version < vk::API_VERSION_1_1 {
            return Err(format!("{name} lacks Vulkan 1.1"));
        }
        if !(has(khr::external_memory_fd::NAME) && shares_buffers(instance, physical)) {
            return Err(format!("{name} cannot share buffers by VK_KHR_external_memory_fd"));
        }
        // Every compute queue can copy, and within the device it is faster than a transfer queue.
        let queue_family = (families.iter())
            .position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
            .ok_or_else(|| format!("{name} has no compute queue"))?;

        let mut ids = vk::PhysicalDeviceIDProperties::default();
        let mut bus = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
        let mut allocations = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut buffers =
            vk::PhysicalDeviceMaintenance4Properties::default().max_buffer_size(u64::MAX);
        let mut chain = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut ids)
            .push_next(&mut allocations);
        if has(ext::pci_bus_info::NAME) {
            chain = chain.push_next(&mut bus);
        }
        if basics.api_version >= vk::API_VERSION_1_3 {
            chain = chain.push_next(&mut buffers);
        }
        // SAFETY: the device has Vulkan 1.1, and knows each structure of the chain.
        unsafe { instance.get_physical_device_properties2(physical, &mut chain) };

        let local_memory = (memory.memory_heaps_as_slice().iter())
            .filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
            .fold(0, |largest, heap| heap.size.max(largest));
        let mut properties = Properties::new(name, identity(&ids, &bus, others), local_memory);
        properties.compute_capability =
            (vk::api_version_major(basics.api_version), vk::api_version_minor(basics.api_version));
        properties.is_software = basics.device_type == PhysicalDeviceType::CPU;
        Ok(Self {
            physical,
            properties,
            rank: RANKS.iter().position(|&it| it == basics.device_type).unwrap_or(RANKS.len()),
            queue_family: queue_family as u32,
            largest_buffer: allocations.max_memory_allocation_size.min(buffers.max_buffer_size),
            most_allocations: basics.limits.max_memory_allocation_count,
            closes_refused_descriptors: basics.vendor_id == vk::VendorId::MESA.as_raw() as u32,
            memory,
        })
    }

    /// The first type that a buffer allows, has the flags and has a heap that is large enough.
    /// Drivers list the plainest and fastest first. An importer must choose as the exporter did,
    /// so the answer never depends on what is free.
    pub fn memory_type(
        &self,
        needs: &vk::MemoryRequirements,
        flags: MemoryPropertyFlags,
    ) -> Option<u32> {
        // These take features that are not enabled.
        let special = MemoryPropertyFlags::PROTECTED | MemoryPropertyFlags::DEVICE_COHERENT_AMD;
        (0..).zip(self.memory.memory_types_as_slice()).find_map(|(index, kind)| {
            let fits = needs.memory_type_bits & (1 << index) != 0
                && kind.property_flags & (flags | special) == flags
                && needs.size <= self.memory.memory_heaps[kind.heap_index as usize].size;
            fits.then_some(index)
        })
    }
}

fn shares_buffers(instance: &ash::Instance, physical: vk::PhysicalDevice) -> bool {
    let question =
        vk::PhysicalDeviceExternalBufferInfo::default().usage(USAGE).handle_type(OPAQUE_FD);
    let mut answer = vk::ExternalBufferProperties::default();
    // SAFETY: the device is the instance's, and has Vulkan 1.1.
    unsafe {
        instance.get_physical_device_external_buffer_properties(physical, &question, &mut answer);
    }
    answer.external_memory_properties.external_memory_features.contains(
        vk::ExternalMemoryFeatureFlags::EXPORTABLE | vk::ExternalMemoryFeatureFlags::IMPORTABLE,
    )
}

/// Vulkan's own UUID will not do. One GPU under two drivers must be two devices, since neither
/// imports the other's memory, and some drivers give one UUID to every device of a model.
fn identity(
    ids: &vk::PhysicalDeviceIDProperties<'_>,
    bus: &vk::PhysicalDevicePCIBusInfoPropertiesEXT<'_>,
    others: &[Adapter],
) -> [u8; 16] {
    let place = [bus.pci_domain, bus.pci_bus, bus.pci_device, bus.pci_function];
    let place = place.map(u32::to_le_bytes);
    let name = [&ids.driver_uuid, place.as_flattened()].concat();
    let mut uuid = Uuid::new_v5(&Uuid::from_bytes(ids.device_uuid), &name);
    // Only their order is left to tell these apart.
    while others.iter().any(|other| other.properties.uuid == uuid.into_bytes()) {
        uuid = Uuid::new_v5(&uuid, b"next");
    }
    uuid.into_bytes()
}
