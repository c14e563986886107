//! Triton's restricted APIs: groups of routes that need a key in a header.

use hyper::HeaderMap;
use serde::Deserialize;
use subtle::ConstantTimeEq;

/// Every route is in one of these groups.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    Health,
    Metadata,
    Inference,
    SharedMemory,
    ModelConfig,
    ModelRepository,
    Statistics,
    Trace,
    Logging,
}

/// The keys of one port: a group, the name of its header, and the value that this must have.
#[derive(Deserialize)]
pub struct Keys(Vec<(Api, String, String)>);

impl Keys {
    /// The name of the header that a request to `api` needs and does not have right.
    pub fn missing_key(&self, api: Api, headers: &HeaderMap) -> Option<&str> {
        let (_, header, key) = self.0.iter().find(|it| it.0 == api)?;
        let given = headers.get(header.as_str());
        let is_right = given.is_some_and(|it| it.as_bytes().ct_eq(key.as_bytes()).into());
        (!is_right).then_some(header)
    }
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_list().entries(self.0.iter().map(|it| it.0)).finish()
    }
}
