//! Just enough of protobuf's text format to help the parser along, and to find a setting's line.

use std::borrow::Cow;
use std::iter;

/// Comments, quoted strings, words, and single other characters. Together they are the text.
pub fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let first = text.chars().next()?;
        let len = match first {
            '#' => text.find('\n'),
            '"' | '\'' => {
                let mut escaped = false;
                let end = text[1..].find(|letter| {
                    let ends = letter == '\n' || letter == first && !escaped;
                    escaped = letter == '\\' && !escaped;
                    ends
                });
                end.map(|end| end + 2)
            }
            _ if is_in_word(first) => text.find(|letter| !is_in_word(letter)),
            _ => Some(first.len_utf8()),
        };
        let piece;
        (piece, text) = text.split_at(len.unwrap_or(text.len()));
        Some(piece)
    })
}

pub fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-".contains(letter)
}

/// The same config on the same lines, in a form that prost-reflect takes. It wants a colon in
/// `input [`, which Triton's own examples leave out, and knows only ASCII's spaces and no surrogates.
pub fn tidy(text: &str) -> String {
    let (mut tidied, mut after_word) = (String::with_capacity(text.len()), false);
    for piece in pieces(text) {
        let is_blank = piece.trim().is_empty();
        if piece == "[" && after_word {
            tidied.push(':');
        }
        if !is_blank && !piece.starts_with('#') {
            after_word = piece.starts_with(is_in_word);
        }
        tidied += &if is_blank && piece != "\n" { " ".into() } else { join_surrogates(piece) };
    }
    tidied
}

/// Writes each pair such as `\ud83d\ude00`, which is how JSON escapes an emoji, as one escape.
fn join_surrogates(piece: &str) -> Cow<'_, str> {
    if !piece.contains(r"\u") {
        return piece.into();
    }
    let unit = |text: &str, at: usize| {
        u16::from_str_radix(text.get(at..at + 6)?.strip_prefix(r"\u")?, 16).ok()
    };
    let (mut joined, mut rest) = (String::new(), piece);
    while let Some(at) = rest.find('\\') {
        let pair = unit(rest, at).zip(unit(rest, at + 6));
        let letter = pair.and_then(|pair| char::decode_utf16(<[u16; 2]>::from(pair)).next()?.ok());
        if let Some(letter) = letter.filter(|letter| letter.len_utf16() == 2) {
            joined += &format!(r"{}\U{:08X}", &rest[..at], u32::from(letter));
            rest = &rest[at + 12..];
        } else {
            // With what it escapes, which may be another backslash.
            let (passed, after) = rest.split_at(rest.ceil_char_boundary(at + 2));
            joined += passed;
            rest = after;
        }
    }
    (joined + rest).into()
}

/// The line of the last of `path` that is found. Its words and strings are looked for in order.
pub fn find(text: &str, path: &[&str]) -> Option<usize> {
    let mut line = 1;
    let mut pieces = pieces(text).map(|piece| {
        line += usize::from(piece.ends_with('\n'));
        (piece.trim_matches(['"', '\'']), line)
    });
    let found = path.iter().map_while(|wanted| pieces.find(|(piece, _)| piece == wanted));
    found.last().map(|(_, line)| line)
}
