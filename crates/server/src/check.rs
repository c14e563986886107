//! `tensorferry check-models`: the server's own load, up to where a model's code would run.

use std::collections::BTreeMap;

use tensorferry_protocol::schema::repository_index_response::ModelIndex;

use crate::base::Options;
use crate::model::READY;
use crate::run::Server;

/// A model's name and version, whether it would load if that can be told, and why not.
pub type Verdict = (String, String, Option<bool>, String);

/// One verdict for each version of each model.
pub fn check_models(mut options: Options) -> Result<Vec<Verdict>, String> {
    options.check_only = true;
    let (Server { service, manager }, _runtime) = Server::new(options, None)?;
    manager.start()?;
    let mut rows = manager.repository.index(|_| false);
    // An ensemble's fit cannot be judged while a step's code has yet to declare its tensors.
    let mut undeclared = BTreeMap::new();
    for model in service.loaded_models() {
        if model.signature.inputs.is_empty() || model.signature.outputs.is_empty() {
            undeclared.insert(model.signature.model.clone(), model.signature.model.clone());
        }
    }
    let mut verdicts = Vec::new();
    loop {
        let is_fine =
            |step: &String| undeclared.contains_key(step) || manager.repository.serves(step, None);
        let cause = |name: &str| {
            let steps = manager.steps_of(name);
            steps
                .iter()
                .find_map(|it| undeclared.get(it))
                .filter(|_| steps.iter().all(is_fine))
                .cloned()
        };
        let unsure = |(at, row): (usize, &ModelIndex)| {
            Some((at, cause(&row.name).filter(|_| row.state != READY)?))
        };
        let Some((at, step)) = rows.iter().enumerate().find_map(unsure) else { break };
        let row = rows.remove(at);
        let why = format!("the inputs and outputs of '{step}' are not known until it has loaded");
        undeclared.insert(row.name.clone(), step);
        verdicts.push((row.name, row.version, None, why));
    }
    verdicts.extend(
        rows.into_iter().map(|it| (it.name, it.version, Some(it.state == READY), it.reason)),
    );
    verdicts.sort();
    manager.close();
    Ok(verdicts)
}
