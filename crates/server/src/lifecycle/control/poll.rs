//! Poll mode: the models follow their folders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::load_op::{Errand, Sources};
use crate::base::log::Level;
use crate::base::sync::locked;
use crate::lifecycle::files::source::{Folders, Source, Stamp, discover};
use crate::process::TICK;
use crate::run::Context;

/// A folder must stay the same for this long, or a period if that is less: it may be half copied.
const CALM: Duration = Duration::from_secs(1);

/// How each folder was when it was last acted on. So one that failed is not tried again unchanged.
pub type Seen = BTreeMap<String, Result<Stamp, String>>;

/// Returns when the server drains.
pub fn follow(context: &Arc<Context>, period: Duration, mut seen: Seen) {
    let mut edition = context.control.latest_edition.load(Relaxed);
    // Zero means never, as in Triton.
    while !period.is_zero() && pause(context, period) {
        if let Err(cause) = poll(context, period.min(CALM), &mut seen, &mut edition) {
            context.log.write(Level::Error, format_args!("{cause}; the models stay as they are"));
        }
    }
}

/// False if the server began to drain meanwhile.
fn pause(context: &Context, time: Duration) -> bool {
    let until = Instant::now() + time;
    while !*context.draining.borrow() && !context.is_stopping() {
        let Some(left) = until.checked_duration_since(Instant::now()) else { return true };
        thread::sleep(left.min(TICK));
    }
    false
}

fn look(context: &Context) -> Result<(Folders, Seen), String> {
    let folders = discover(&context.options)?;
    let stamps =
        folders.iter().map(|(name, it)| (name.clone(), it.clone().map(|it| Stamp::of(&it))));
    let stamps = stamps.collect();
    Ok((folders, stamps))
}

/// Loads go on in the background, so one that hangs holds up no later poll. `edition` tells whether
/// any has succeeded since the last.
fn poll(
    context: &Arc<Context>,
    calm: Duration,
    seen: &mut Seen,
    edition: &mut u64,
) -> Result<(), String> {
    let (_, first) = look(context)?;
    let latest = context.control.latest_edition.load(Relaxed);
    // A step that was loaded may mend an ensemble that failed.
    let unfit = if latest == *edition { Vec::new() } else { context.repository.failed_reloads() };
    *edition = latest;
    if first == *seen && unfit.is_empty() || !pause(context, calm) {
        return Ok(());
    }
    let (folders, second) = look(context)?;
    let errand = Errand { context, asker: None };
    let mut changed = Sources::new();
    for (name, folder) in folders.iter().filter(|it| second.get(it.0) == first.get(it.0)) {
        let is_new = seen.insert(name.clone(), second[name].clone()).as_ref() != second.get(name);
        match folder {
            Ok(folder) if is_new || unfit.contains(name) => {
                let source = Source::in_repository(&context.options, name, folder);
                if is_new || !source.steps().is_empty() {
                    changed.insert(name.clone(), Arc::new(source));
                }
            }
            Err(cause) if is_new => errand.report_reload(name, cause),
            _ => {}
        }
    }
    if !changed.is_empty() {
        let (context, batch) = (context.clone(), errand.announce(changed, &Folders::new()));
        let load = move || drop(Errand { context: &context, asker: None }.run(batch));
        errand.context.spawn("load", load)?;
    }
    let needed = steps_of_busy_ensembles(context);
    let is_gone = |name: &String, _: &mut _| {
        !first.contains_key(name) && !second.contains_key(name) && !needed.contains(name)
    };
    seen.extract_if(.., is_gone).try_for_each(|(name, _)| errand.unload(&name, false))
}

/// A changed ensemble may trade a step that is gone for one that is new. It serves meanwhile.
fn steps_of_busy_ensembles(context: &Context) -> BTreeSet<String> {
    let (busy, records) = (context.control.turns.busy(), locked(&context.control.records));
    let ensembles = busy.iter().filter_map(|name| records.get(name));
    ensembles.flat_map(|it| it.source.steps()).map(String::from).collect()
}
