//! The state with which a model's sequences begin.

use std::fs;
use std::path::Path;

use tensorferry::Arena;
use tensorferry_protocol::config::State;

use crate::scheduler::States;
use crate::wire::Payload;

/// `folder` is the model's.
pub fn read(
    declared: Vec<State>,
    model: &str,
    folder: &Path,
    arena: &Arena,
) -> Result<States, String> {
    let value = |state: &State| {
        let input = state.initial.clone();
        let Some(name) = &input.data else { return Ok(input.with(Payload::zeroes())) };
        let file = folder.join("initial_state").join(name);
        let bytes = match fs::metadata(&file) {
            Ok(it) if !it.is_file() => Err("it is not a regular file".into()),
            Ok(it) => input.check_len(model, it.len() as usize).map_err(|it| it.message),
            Err(error) => Err(error.to_string()),
        }
        .and_then(|()| fs::read(&file).map_err(|error| error.to_string()));
        let place = |bytes: Vec<u8>| Payload::of_input(arena, model, input.with(bytes.into()));
        (bytes.and_then(|bytes| place(bytes).map_err(|it| it.message)))
            .map_err(|cause| format!("{}: {cause}", file.display()))
    };
    let initial = declared.iter().map(value).collect::<Result<_, String>>()?;
    Ok(States { declared, initial })
}
