//! The bodies of `generate` and `generate_stream`: flat objects with one member a tensor.

use bytes::Bytes;

use crate::encoding::elements::{self, Elements};
use crate::types::json::{Reader, Writer};
use crate::types::message::push_item;
use crate::{Origin, Parameter, Request, Response, Result, Signature, invalid};

const OWN_MEMBERS: [&str; 3] = ["id", "model_name", "model_version"];

/// Reads a request. A member that names an input is that input, and any other is a parameter,
/// whether or not it is inside `parameters`. One that is `null` counts as left out.
pub fn decode<'a>(
    signature: &Signature,
    json: &'a [u8],
    deepest: usize,
) -> Result<Request<Elements<'a>>> {
    let mut request = Request::default();
    Reader::document(json, deepest, |key, reader| match key {
        _ if reader.skip_null()? => Ok(()),
        _ if signature.input(key).is_some() => member(signature, &mut request, key, reader),
        "id" => reader.string().map(|id| request.id = id.into()),
        "parameters" => reader.object(|key, reader| member(signature, &mut request, key, reader)),
        _ => member(signature, &mut request, key, reader),
    })?;
    Ok(request)
}

fn member<'a>(
    signature: &Signature,
    request: &mut Request<Elements<'a>>,
    key: &str,
    reader: &mut Reader<'a>,
) -> Result<()> {
    if reader.skip_null()? {
        return Ok(());
    }
    let Some(port) = signature.input(key) else {
        let value = match reader.peek() {
            Some(b'[' | b'{') => Parameter::Json(reader.raw()?.into()),
            _ => reader.parameter(key)?,
        };
        return push_item(&mut request.parameters, "parameters", (key.into(), value));
    };
    let (elements, mut count) = (Elements(*reader), 0);
    let mut leaf = |reader: &mut Reader| {
        count += 1;
        match reader.peek() {
            Some(b'[' | b'{') => Err(invalid!(
                "can not convert input '{key}' to tensor: give one value or a flat array of them"
            )),
            _ => reader.skip(),
        }
    };
    if reader.peek() == Some(b'[') { reader.array(leaf) } else { leaf(reader) }?;
    push_item(&mut request.inputs, "inputs", port.shapeless(count, elements)?)
}

/// A response as the body of `generate`.
pub fn encode(origin: Origin, response: &Response<Bytes>) -> Result<Bytes> {
    let mut writer = Writer::default();
    write(&mut writer, origin, response).map(|()| writer.0.into())
}

/// A response or an error as one server-sent event.
pub fn encode_event(origin: Origin, outcome: &Result<Response<Bytes>>) -> Bytes {
    let mut writer = Writer::default();
    writer.0.extend_from_slice(b"data: ");
    let written = match outcome {
        Ok(response) => write(&mut writer, origin, response),
        Err(failure) => Err(failure.clone()),
    };
    match written {
        Ok(()) => writer.0.extend_from_slice(b"\n\n"),
        Err(failure) => {
            writer.0 = format!("data: {}\n\n", crate::http::encode_error(&failure.message)).into();
        }
    }
    if writer.0.is_ascii() {
        writer.0.into()
    } else {
        escape_line_ends(writer.into_string()).into()
    }
}

/// JSON escapes ASCII's line ends. Clients that split lines, as Python does, cut at these too.
pub(crate) fn escape_line_ends(mut json: String) -> String {
    for (end, escape) in [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")] {
        if json.contains(end) {
            json = json.replace(end, escape);
        }
    }
    json
}

fn write(writer: &mut Writer, origin: Origin, response: &Response<Bytes>) -> Result<()> {
    writer.begin_response(origin, &Vec::new());
    // As in Triton, parameters stand beside the outputs. None may take the place of another member.
    for (name, value) in &response.parameters {
        if !OWN_MEMBERS.contains(&name.as_str())
            && response.outputs.iter().all(|it| it.name != *name)
        {
            writer.key(name).parameter(value);
        }
    }
    for output in &response.outputs {
        writer.key(&output.name);
        if output.count() == 1 {
            elements::write(writer, output)?;
        } else {
            writer.open(b'[');
            elements::write(writer, output)?;
            writer.close(b']');
        }
    }
    writer.close(b'}');
    Ok(())
}
