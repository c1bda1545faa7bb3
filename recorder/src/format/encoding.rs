//! Writes two variants of perf.data: pipe mode, and zstd-compressed records.

use std::io;

use bytes::{BufMut, BytesMut};
use zstd::stream::raw::{Encoder, InBuffer, Operation, OutBuffer};

use super::features::Feature;
use super::header::{Header, MAGIC, PIPE_HEADER_BYTES};
use super::record::{HEADER_BYTES, Kind, put_record};

const MAX_BODY_BYTES: usize = u16::MAX as usize - HEADER_BYTES;

/// What a pipe starts with: the magic, and then the header as records.
pub fn pipe_preamble(header: &Header) -> io::Result<BytesMut> {
    let mut out = BytesMut::from(&[*MAGIC, (PIPE_HEADER_BYTES as u64).to_le_bytes()].concat()[..]);
    let attr_size = header.attr_size();
    for event in header.events.iter() {
        let mut body = Vec::new();
        event.attr.encode(attr_size, &mut body);
        for &id in &event.ids {
            body.put_u64_le(id);
        }
        if body.len() > MAX_BODY_BYTES {
            return Err(io::Error::other("a pipe holds at most 8,000 descriptors for each event"));
        }
        put_record(&mut out, Kind::ATTR, 0, |out| out.put_slice(&body));
    }
    let mut features = header.features.encode(&header.events, attr_size);
    let tracing_data = features.remove(&Feature::TRACING_DATA);
    // An empty feature one past the last ends the list.
    features.insert(Feature(Feature::LAST_KNOWN.0 + 1), Vec::new());
    for (Feature(bit), body) in
        features.into_iter().filter(|(_, body)| body.len() + 16 <= MAX_BODY_BYTES)
    {
        put_record(&mut out, Kind::FEATURE, 0, |out| {
            out.put_u64_le(bit.into());
            out.put_slice(&body);
            out.put_bytes(0, body.len().next_multiple_of(8) - body.len());
        });
    }
    if let Some(mut data) = tracing_data {
        data.resize(data.len().next_multiple_of(8), 0);
        put_record(&mut out, Kind::TRACING_DATA, 0, |out| out.put_u64_le(data.len() as u64));
        out.put_slice(&data);
    }
    Ok(out)
}

/// Turns records into COMPRESSED records. Together they form one zstd stream. It is flushed after
/// each COMPRESSED record, so a file that ends after any of them is readable.
pub struct Compressor {
    zstd: Encoder<'static>,
    piece: Vec<u8>,
    out: BytesMut,
}

impl Compressor {
    /// Even incompressible input of this size fits in a record.
    const PIECE_BYTES: usize = 60 << 10;

    /// Also adds the COMPRESSED feature to `header`.
    pub fn new(level: i32, header: &mut Header) -> io::Result<Self> {
        // The version, the type (zstd), the level, a placeholder for the ratio, and an upper bound
        // on a record's decompressed size.
        let feature = [0, 1, level as u32, 1, 512 << 10].map(u32::to_le_bytes).concat();
        header.features.opaque.insert(Feature::COMPRESSED, feature);
        Ok(Self {
            zstd: Encoder::new(level)?,
            piece: Vec::with_capacity(MAX_BODY_BYTES),
            out: BytesMut::new(),
        })
    }

    pub fn compress(&mut self, records: &[u8]) -> io::Result<&[u8]> {
        self.out.clear();
        for piece in records.chunks(Self::PIECE_BYTES) {
            self.piece.clear();
            let mut input = InBuffer::around(piece);
            let mut output = OutBuffer::around(&mut self.piece);
            self.zstd.run(&mut input, &mut output)?;
            if self.zstd.flush(&mut output)? > 0
                || input.pos() < piece.len()
                || output.pos() > MAX_BODY_BYTES
            {
                return Err(io::Error::other("zstd made the data larger than it may"));
            }
            put_record(&mut self.out, Kind::COMPRESSED, 0, |out| out.put_slice(&self.piece));
        }
        Ok(&self.out)
    }
}
