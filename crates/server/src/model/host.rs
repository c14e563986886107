//! What a worker may ask of the server that is above this layer.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tensorferry_protocol::Result;
use tensorferry_protocol::control::Overrides;

use super::Model;

/// Who needs a model that may not be loaded.
pub enum Demand {
    Client,
    /// A model that is serving.
    Model,
    /// The model of this name, whose own load waits for the answer.
    Loading(String),
}

/// Workers call back through this, to call, load and unload models. `requester` is the model that
/// asks, if its own load waits for the answer.
pub trait Host: Send + Sync {
    /// The model that takes requests for this name. An empty `version` means the highest.
    fn resolve(&self, name: &str, version: &str) -> Result<Arc<Model>>;

    /// Like [`Self::resolve`], but in on-demand mode it loads the model. Any thread may poll it.
    fn acquire(
        self: Arc<Self>,
        name: String,
        version: String,
        demand: Demand,
    ) -> BoxFuture<'static, Result<Arc<Model>>>;

    /// Whether [`Self::acquire`] would try to load the model.
    fn could_load(self: Arc<Self>, name: String, version: String) -> BoxFuture<'static, bool>;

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

/// Whether a model would take a request. It loads none.
pub async fn is_ready(host: Arc<dyn Host>, name: &str, version: &str) -> bool {
    match host.resolve(name, version) {
        Ok(model) => model.is_ready().await,
        Err(_) => host.could_load(name.into(), version.into()).await,
    }
}
