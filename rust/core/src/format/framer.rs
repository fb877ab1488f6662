//! Turns events into frames.

use zstd::zstd_safe::{CCtx, compress_bound};

use super::events::Chunk;
use super::frame::{Header, Kind, Place};
use super::{LeaseId, State};

/// Below this, compression costs more time than its few saved bytes are worth.
const COMPRESS_BYTES_MIN: usize = 256;
const APPEND_LEVEL: i32 = 1;
const COMPACT_LEVEL: i32 = 9;
/// Scratch space that one huge event has grown past this is given back.
const SCRATCH_BYTES_MAX: usize = 4 << 20;

/// Where the next frame goes, and what it follows.
#[derive(Debug, Clone, Copy)]
pub struct Pen {
    pub place: Place,
    pub lease: LeaseId,
    pub offset: u64,
    pub state: State,
    /// How much of the segment is synced: the mark of the next frames.
    pub synced: u64,
}

impl Pen {
    /// A frame without events. The pen moves past it, unless it is a trailer.
    pub fn plain_frame(&mut self, kind: Kind, payload: &[u8]) -> Vec<u8> {
        let header = self.header(kind, payload, payload.len(), 0, self.state);
        if !kind.is_trailer() {
            self.offset = header.end();
        }
        [&header.encode(self.place), payload].concat()
    }

    fn header(
        &self,
        kind: Kind,
        stored: &[u8],
        raw_bytes: usize,
        count: u32,
        after: State,
    ) -> Header {
        Header {
            offset: self.offset,
            kind,
            compressed: stored.len() < raw_bytes,
            count,
            stored_bytes: stored.len() as u32,
            raw_bytes: raw_bytes as u32,
            after,
            mark: if kind.is_trailer() { self.offset } else { self.synced },
            lease: self.lease,
            payload_crc: crc32c::crc32c(stored),
        }
    }
}

pub struct Framer {
    pub frame_bytes: usize,
    level: i32,
    zstd: Option<CCtx<'static>>,
    joined: Vec<u8>,
    compressed: Vec<u8>,
}

impl Framer {
    pub fn for_appends(frame_bytes: usize) -> Self {
        let zstd = CCtx::try_create();
        Self { frame_bytes, level: APPEND_LEVEL, zstd, joined: Vec::new(), compressed: Vec::new() }
    }

    pub fn for_compaction(frame_bytes: usize) -> Self {
        Self { level: COMPACT_LEVEL, ..Self::for_appends(frame_bytes) }
    }

    /// Takes the chunks of one frame from the front of `chunks`, and adds that frame to `out`.
    /// The frame that takes the last chunk is the BATCH.
    pub fn next_frame(
        &mut self,
        pen: &mut Pen,
        chunks: &mut &[impl AsRef<Chunk>],
        out: &mut Vec<u8>,
    ) {
        let mut bytes = 0;
        let fits = |chunk: &&Chunk| {
            bytes += chunk.bytes.len();
            bytes <= self.frame_bytes
        };
        let taken = chunks.iter().map(AsRef::as_ref).take_while(fits).count().max(1);
        let Some(group @ [.., last]) = chunks.split_off(..taken) else { return };
        let last = last.as_ref();
        let raw = if taken == 1 {
            &last.bytes
        } else {
            self.joined.clear();
            group.iter().for_each(|chunk| self.joined.extend(&chunk.as_ref().bytes));
            &self.joined
        };
        // Without memory for compression, or a gain from it, the events are stored as they are.
        self.compressed.clear();
        let shrunk = raw.len() >= COMPRESS_BYTES_MIN
            && self.compressed.try_reserve(compress_bound(raw.len())).is_ok()
            && self.zstd.as_mut().is_some_and(|zstd| {
                zstd.compress(&mut self.compressed, raw, self.level)
                    .is_ok_and(|len| len < raw.len())
            });
        let stored = if shrunk { &self.compressed } else { raw };
        let kind = if chunks.is_empty() { Kind::Batch } else { Kind::Part };
        let count = (last.after.count - pen.state.count) as u32;
        let header = pen.header(kind, stored, raw.len(), count, last.after);
        out.extend(header.encode(pen.place));
        out.extend(stored);
        (pen.offset, pen.state) = (header.end(), header.after);
        self.compressed.clear();
        self.compressed.shrink_to(SCRATCH_BYTES_MAX);
    }
}
