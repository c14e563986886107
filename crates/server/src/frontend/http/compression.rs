//! gzip and deflate, both ways.

use std::io::{self, Read, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use hyper::HeaderMap;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use tensorferry_protocol::{Result, invalid};

use crate::base::{Budget, Buffer, block_if_large};

/// A body that unpacks to more than this is measured before any more of it is kept.
const MAX_UNMEASURED: usize = 16 << 20;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
}

impl Encoding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Gzip, Self::Deflate].into_iter().find(|it| it.name().eq_ignore_ascii_case(name))
    }

    pub fn of_request(headers: &HeaderMap) -> Result<Option<Self>> {
        let Some(name) = headers.get(CONTENT_ENCODING) else { return Ok(None) };
        match String::from_utf8_lossy(name.as_bytes()).trim() {
            "" | "identity" => Ok(None),
            name => Self::named(name).map(Some).ok_or_else(|| {
                invalid!("Content-Encoding '{name}' is not supported; use gzip or deflate")
            }),
        }
    }

    /// The client's favourite. Of equals, the first.
    pub fn for_response(headers: &HeaderMap) -> Option<Self> {
        let offers = headers.get(ACCEPT_ENCODING)?.to_str().ok()?.rsplit(',').filter_map(|offer| {
            let (name, weight) = offer.split_once(';').unwrap_or((offer, "q=1"));
            let weight: f32 = weight.trim().strip_prefix("q=")?.parse().ok()?;
            let encoding = Self::named(name.trim());
            (weight > 0.0 && (encoding.is_some() || name.trim() == "identity"))
                .then_some((encoding, weight))
        });
        offers.max_by(|one, other| one.1.total_cmp(&other.1))?.0
    }

    /// `None` if it unpacks to more than `limit` bytes.
    pub fn decompress(self, packed: &[u8], limit: usize, budget: &Budget) -> Result<Option<Bytes>> {
        let mut buffer = Buffer::new(budget, limit);
        // Deflate expands up to a thousandfold.
        block_if_large(packed.len().saturating_mul(256), || {
            if self.unpack(packed, MAX_UNMEASURED.min(limit), |piece| buffer.push(piece))?.is_none()
            {
                let Some(len) = self.unpack(packed, limit, |_| Ok(()))? else { return Ok(None) };
                buffer = Buffer::new(budget, len);
                buffer.grow_to(len)?;
                self.unpack(packed, len, |piece| buffer.push(piece))?;
            }
            Ok(Some(buffer.into_bytes()))
        })
    }

    /// Gives `sink` each piece and returns their total size, or stops with `None` past `most`.
    fn unpack(
        self,
        packed: &[u8],
        most: usize,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<usize>> {
        let mut reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Deflate => Box::new(ZlibDecoder::new(packed)),
        };
        let corrupt = |error| invalid!("the request body is not valid {}: {error}", self.name());
        let (mut piece, mut total) = ([0; 32 << 10], 0);
        loop {
            let len = reader.read(&mut piece).map_err(corrupt)?;
            total += len;
            if len == 0 || total > most {
                return Ok((total <= most).then_some(total));
            }
            sink(&piece[..len])?;
        }
    }

    pub fn compress(self, pieces: &[Bytes]) -> Bytes {
        fn feed<W: Write>(mut encoder: W, pieces: &[Bytes]) -> io::Result<W> {
            pieces.iter().try_for_each(|piece| encoder.write_all(piece)).map(|()| encoder)
        }
        let level = Compression::fast();
        let packed = match self {
            Self::Gzip => {
                feed(GzEncoder::new(Vec::new(), level), pieces).and_then(|it| it.finish())
            }
            Self::Deflate => {
                feed(ZlibEncoder::new(Vec::new(), level), pieces).and_then(|it| it.finish())
            }
        };
        packed.expect("writing to memory does not fail").into()
    }
}
