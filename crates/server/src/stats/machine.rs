//! Triton's figures for the whole machine, from /proc and NVML.

use std::collections::HashMap;
use std::sync::Mutex;
use std::{fs, mem};

use super::page::{Page, Sample};
use crate::base::locked;

#[derive(Default)]
pub struct Machine {
    /// The idle and the total ticks at the last scrape.
    ticks: Mutex<(u64, u64)>,
    /// What each GPU had used at the first scrape.
    joules: Mutex<HashMap<String, f64>>,
}

impl Machine {
    pub fn report_gpus(&self, page: &mut Page) {
        for gpu in tensorferry_cuda::gpu_usage() {
            let labels = [("gpu_uuid", &*gpu.uuid)];
            for (name, help, value) in [
                ("nv_gpu_utilization", "The share of the time that it is busy", gpu.utilization),
                ("nv_gpu_memory_total_bytes", "The GPU's memory", gpu.total_bytes),
                ("nv_gpu_memory_used_bytes", "The GPU's memory that is in use", gpu.used_bytes),
                ("nv_gpu_power_usage", "The power that it draws, in watts", gpu.watts),
                ("nv_gpu_power_limit", "The power that it may draw, in watts", gpu.limit_watts),
            ] {
                if let Some(value) = value {
                    page.add(name, help, &labels, Sample::Gauge(value));
                }
            }
            if let Some(joules) = gpu.joules {
                let used = joules - *locked(&self.joules).entry(gpu.uuid.clone()).or_insert(joules);
                let help = "The joules that it has used since the first scrape";
                page.add("nv_energy_consumption", help, &labels, Sample::Counter(used));
            }
        }
    }

    pub fn report_cpu(&self, page: &mut Page) {
        let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        let bytes = |key| numbers(&memory, key).first().map(|&kibibytes| kibibytes as f64 * 1024.0);
        let total = bytes("MemTotal:");
        let used = total.zip(bytes("MemAvailable:")).map(|(total, free)| total - free);
        for (name, help, value) in [
            (
                "nv_cpu_utilization",
                "The machine's CPU use since the last scrape, 0 to 1",
                self.load(),
            ),
            ("nv_cpu_memory_total_bytes", "The machine's memory", total),
            ("nv_cpu_memory_used_bytes", "The machine's memory that is in use", used),
        ] {
            if let Some(value) = value {
                page.add(name, help, &[], Sample::Gauge(value));
            }
        }
    }

    fn load(&self) -> Option<f64> {
        let mut before = locked(&self.ticks);
        let ticks = numbers(&fs::read_to_string("/proc/stat").ok()?, "cpu ");
        // The later columns are counted in these too. The fourth is idle, the fifth waiting for
        // I/O.
        let ticks = ticks.get(..8)?;
        let (idle, total) = (ticks[3] + ticks[4], ticks.iter().sum());
        let before = mem::replace(&mut *before, (idle, total));
        let (idle, total) = (idle.saturating_sub(before.0), total.saturating_sub(before.1));
        Some(total.saturating_sub(idle) as f64 / total.max(1) as f64)
    }
}

/// Those on the line that starts with `key`.
fn numbers(text: &str, key: &str) -> Vec<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    line.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

/// A process's proportional set size, in which a page that processes share counts once in all.
pub fn memory_of(pid: u32) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    Some(numbers(&text, "Pss:").first()? << 10)
}
