//! Versioned objects under keys.

use std::sync::Arc;
use std::time::Duration;

use tensorferry_core::{Error, Result, Wait};

use super::{Arena, Value};
use crate::heap::{Key, Label, Space};
use crate::member::Member;
use crate::message::{Copying, MessageBuilder};
use crate::store::{InitGuard, VersionRef, find_version, publish_next};

/// Objects under keys, for any number of readers in any number of processes.
///
/// A reader gets one whole version, with no copy and read-only, and keeps it for as long as it
/// likes. No writer waits for it. A version is freed once it is neither its key's newest nor held.
///
/// ```
/// # use tensorferry_core::Tensor;
/// # use tensorferry_ipc::Arena;
/// let store = Arena::new()?.store();
/// let first = store.put("weights", Tensor::from_vec(vec![1.0f32, 2.0], &[2])?)?;
/// let held = Tensor::try_from(store.get("weights")?)?;
///
/// store.put("weights", Tensor::from_vec(vec![3.0f32, 4.0], &[2])?)?;
/// let (version, newer) = store.wait("weights", first, None)?;
/// assert_eq!((version, Tensor::try_from(newer)?.to_vec::<f32>()?), (2, vec![3.0, 4.0]));
/// assert_eq!(held.to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    arena: Arena,
}

/// What comes of asking for a key that may have to be made.
pub enum Lookup<'a> {
    /// It has a version.
    Found(VersionRef),
    /// It has none, and the caller is to make it.
    Missing(InitGuard<'a>),
}

impl Arena {
    /// The arena's store.
    pub fn store(&self) -> Store {
        Store { arena: self.clone() }
    }
}

impl Store {
    /// Stores a snapshot of `value` as the key's next version, and returns its number. The numbers
    /// of a key only ever rise, even if it is deleted in between.
    ///
    /// Device tensors are stored as the current streams will leave them. The call waits for that.
    pub fn put(&self, key: &str, value: impl Into<Value>) -> Result<u64> {
        self.put_with(key, value, Copying::Always)
    }

    /// Like [`Self::put`], but may store tensors of the arena without copying them. Nobody must
    /// write those again.
    pub fn put_with(&self, key: &str, value: impl Into<Value>, copying: Copying) -> Result<u64> {
        self.publish(key, &value.into().into_message(self.member())?, copying, Wait::FOREVER)
    }

    /// The key's newest version, or [`Error::NotFound`].
    pub fn get(&self, key: &str) -> Result<Value> {
        self.newest(key, Wait::FOREVER)?.read(Wait::FOREVER, Value::read)?
    }

    /// The key's newest version and its number, once that is above `newer_than`. Every version is
    /// newer than zero.
    pub fn wait(
        &self,
        key: &str,
        newer_than: u64,
        timeout: Option<Duration>,
    ) -> Result<(u64, Value)> {
        let version = self.await_newer(key, newer_than, Wait::FOREVER.with_timeout(timeout))?;
        Ok((version.number(), version.read(Wait::FOREVER, Value::read)??))
    }

    /// The key's newest version. If it has none, one caller in all runs `make` and stores the
    /// result while the others wait. If `make` fails or its process dies, the next runs its own.
    pub fn get_or_create<V: Into<Value>>(
        &self,
        key: &str,
        make: impl FnOnce() -> Result<V>,
    ) -> Result<Value> {
        let version = match self.get_or_lock(key, Wait::FOREVER)? {
            Lookup::Found(version) => version,
            Lookup::Missing(guard) => {
                let builder = make()?.into().into_message(self.member())?;
                guard.publish(&builder, Copying::Always, Wait::FOREVER)?
            }
        };
        version.read(Wait::FOREVER, Value::read)?
    }

    /// Removes the key, or fails with [`Error::NotFound`]. Readers keep what they have.
    pub fn delete(&self, key: &str) -> Result<()> {
        self.remove(key, Wait::FOREVER)
    }

    /// Whether the key has a version.
    pub fn contains(&self, key: &str) -> Result<bool> {
        self.has(key, Wait::FOREVER)
    }

    /// The keys, sorted.
    pub fn keys(&self) -> Result<Vec<String>> {
        self.list_keys(Wait::FOREVER)
    }

    /// The arena that the store is in.
    #[doc(hidden)]
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    fn member(&self) -> &Arc<Member> {
        &self.arena.member
    }

    #[doc(hidden)]
    pub fn publish(
        &self,
        key: &str,
        builder: &MessageBuilder,
        copying: Copying,
        wait: Wait,
    ) -> Result<u64> {
        self.member().check_same(builder.member)?;
        publish_next(builder, Key::new(Space::Store, key)?, copying, wait)
    }

    #[doc(hidden)]
    pub fn newest(&self, key: &str, wait: Wait) -> Result<VersionRef> {
        find_version(self.member(), Key::new(Space::Store, key)?, 0, wait)?
            .ok_or_else(|| missing(key))
    }

    #[doc(hidden)]
    pub fn await_newer(&self, text: &str, newer_than: u64, wait: Wait) -> Result<VersionRef> {
        let key = Key::new(Space::Store, text)?;
        let version = self.poll(wait, || find_version(self.member(), key, newer_than, wait))?;
        version.ok_or_else(|| match newer_than {
            0 => timed_out(format!("nothing was stored under {text:?}")),
            _ => timed_out(format!("{text:?} has no version newer than {newer_than}")),
        })
    }

    #[doc(hidden)]
    pub fn get_or_lock<'a>(&'a self, text: &'a str, wait: Wait) -> Result<Lookup<'a>> {
        let key = Key::new(Space::Store, text)?;
        let find = || Ok::<_, Error>(find_version(self.member(), key, 0, wait)?.map(Lookup::Found));
        let lookup = self.poll(wait, || {
            if let Some(found) = find()? {
                return Ok(Some(found));
            }
            // Look again: the guard's last owner may have published in between.
            let guard = InitGuard::try_new(self.member(), key)?;
            guard.map(|guard| Ok(find()?.unwrap_or(Lookup::Missing(guard)))).transpose()
        })?;
        lookup.ok_or_else(|| timed_out(format!("another caller is still creating {text:?}")))
    }

    /// Waits until no other thread or process is making the key's first version.
    pub(super) fn lock_key<'a>(&'a self, key: Key<'a>, wait: Wait) -> Result<InitGuard<'a>> {
        let guard = self.poll(wait, || InitGuard::try_new(self.member(), key))?;
        guard.ok_or_else(|| timed_out(format!("another caller is still creating {:?}", key.text)))
    }

    /// Tries after each change to the store, until time runs out.
    fn poll<T>(&self, wait: Wait, attempt: impl Fn() -> Result<Option<T>>) -> Result<Option<T>> {
        let member = self.member();
        let changed = &member.region.header().directory.changed;
        loop {
            let seen = changed.epoch();
            if let Some(outcome) = attempt()? {
                return Ok(Some(outcome));
            }
            member.ensure_janitor();
            let Some(timeout) = wait.next_sleep() else { return Ok(None) };
            wait.sleep(|| changed.sleep(seen, timeout))?;
        }
    }

    #[doc(hidden)]
    pub fn remove(&self, text: &str, wait: Wait) -> Result<()> {
        let key = Key::new(Space::Store, text)?;
        let was_there = self.member().lock(wait)?.unlist(key)?;
        self.member().ensure_janitor();
        if was_there { Ok(()) } else { Err(missing(text)) }
    }

    #[doc(hidden)]
    pub fn has(&self, key: &str, wait: Wait) -> Result<bool> {
        let key = Key::new(Space::Store, key)?;
        Ok(self.member().lock(wait)?.look_up(key)?.is_some())
    }

    #[doc(hidden)]
    pub fn list_keys(&self, wait: Wait) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let guard = self.member().lock(wait)?;
        for entry in guard.region.listed() {
            let Label { key, .. } = Label::of(entry?)?;
            keys.extend((key.space == Space::Store).then(|| key.text.to_owned()));
        }
        drop(guard);
        keys.sort_unstable();
        Ok(keys)
    }
}

fn missing(key: &str) -> Error {
    Error::NotFound(format!("nothing is stored under {key:?}"))
}

fn timed_out(reason: String) -> Error {
    Error::Timeout(format!("timed out: {reason}").into())
}
