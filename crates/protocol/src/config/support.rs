//! The settings of Triton's that this server does not act on.
//!
//! One that would change results makes the model unavailable. A hint for speed gets a warning.

use super::{Config, Remark};
use crate::schema::ModelOptimizationPolicy;

impl Config {
    pub(super) fn check_supported(&self) -> Result<(), Remark> {
        let it = &self.settings;
        let lacking = [
            ("batch_input", !it.batch_input.is_empty()),
            ("batch_output", !it.batch_output.is_empty()),
            ("cc_model_filenames", !it.cc_model_filenames.is_empty()),
            ("model_operations", it.model_operations.is_some()),
            ("model_repository_agents", it.model_repository_agents.is_some()),
            ("passive", it.instance_group.iter().any(|group| group.passive)),
            (
                "is_shape_tensor",
                it.input.iter().any(|it| it.is_shape_tensor)
                    || it.output.iter().any(|it| it.is_shape_tensor),
            ),
        ];
        match lacking.into_iter().find(|&(_, used)| used) {
            Some((field, _)) => Err(self.remark(&[field], format!("{field} is not supported"))),
            None => Ok(()),
        }
    }

    /// A remark on each setting that is ignored.
    pub fn ignored(&self) -> Vec<Remark> {
        let it = &self.settings;
        let tuned = |policy: &ModelOptimizationPolicy| {
            let policy = policy.clone();
            ModelOptimizationPolicy {
                graph: policy.graph.filter(|_| it.backend != "onnxruntime"),
                input_pinned_memory: None,
                output_pinned_memory: None,
                ..policy
            } != ModelOptimizationPolicy::default()
        };
        let groups = || it.instance_group.iter();
        let hints = [
            ("optimization", it.optimization.as_ref().is_some_and(tuned)),
            ("metric_tags", !it.metric_tags.is_empty()),
            ("rate_limiter", groups().any(|group| group.rate_limiter.is_some())),
            ("host_policy", groups().any(|group| !group.host_policy.is_empty())),
            ("profile", groups().any(|group| !group.profile.is_empty())),
            ("secondary_devices", groups().any(|group| !group.secondary_devices.is_empty())),
        ];
        let used = hints.into_iter().filter(|&(_, used)| used);
        used.map(|(field, _)| self.remark(&[field], format!("{field} is ignored"))).collect()
    }
}
