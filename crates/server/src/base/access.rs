//! Who may use which routes: bearer keys, and Triton's restricted APIs.

use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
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

/// The keys of one port.
#[derive(Default, Deserialize)]
pub struct Keys {
    /// A group, the name of its header, and the value that this must have.
    restricted: Vec<(Api, String, String)>,
    /// If there are any, each group but `Health` that is not restricted needs one of them.
    bearers: Vec<String>,
}

/// What a request lacks.
pub enum Missing<'a> {
    Header(&'a str),
    Bearer,
}

impl Keys {
    /// A group's own key may come as a bearer key too, which is all that OpenAI's clients send.
    pub fn check(&self, api: Api, headers: &HeaderMap) -> Result<(), Missing<'_>> {
        let is = |given: Option<&[u8]>, key: &String| {
            given.is_some_and(|it| it.ct_eq(key.as_bytes()).into())
        };
        let bearer = || {
            let (scheme, key) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
            scheme.eq_ignore_ascii_case(b"bearer ").then(|| key.trim_ascii())
        };
        match self.restricted.iter().find(|it| it.0 == api) {
            Some((_, header, key)) => {
                let given = headers.get(header.as_str()).map(|it| it.as_bytes());
                if is(given, key) || is(bearer(), key) {
                    Ok(())
                } else {
                    Err(Missing::Header(header))
                }
            }
            None if api == Api::Health || self.bearers.is_empty() => Ok(()),
            None if self.bearers.iter().any(|key| is(bearer(), key)) => Ok(()),
            None => Err(Missing::Bearer),
        }
    }

    /// Whether this header can hold one of the keys.
    pub fn are_in(&self, header: &str) -> bool {
        let has_keys = !(self.restricted.is_empty() && self.bearers.is_empty());
        has_keys && header == AUTHORIZATION
            || self.restricted.iter().any(|it| it.1.eq_ignore_ascii_case(header))
    }
}

impl std::fmt::Debug for Keys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_list().entries(self.restricted.iter().map(|it| it.0)).finish()
    }
}
