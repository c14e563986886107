//! What a worker may ask of the server that is above this layer.

use std::sync::Arc;

use tensorferry_protocol::Result;
use tensorferry_protocol::control::Overrides;

use super::Model;

/// Workers call back through this, to call, load and unload models. `requester` is the model that
/// asks, if its own load waits for the answer.
pub trait Host: Send + Sync {
    /// The model that takes requests for this name. An empty `version` means the highest.
    fn resolve(&self, name: &str, version: &str) -> Result<Arc<Model>>;

    /// Returns once the model serves.
    fn load(
        self: Arc<Self>,
        name: &str,
        overrides: Overrides,
        requester: Option<&str>,
    ) -> Result<()>;

    /// Returns once the model takes no more requests. As in Triton, it need not have been loaded.
    fn unload(self: Arc<Self>, name: &str, with_steps: bool, requester: Option<&str>)
    -> Result<()>;
}

/// Whether a model was found, and is ready.
pub async fn is_ready(resolved: Result<Arc<Model>>) -> bool {
    match resolved {
        Ok(model) => model.is_ready().await,
        Err(_) => false,
    }
}
