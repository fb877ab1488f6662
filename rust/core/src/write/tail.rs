//! The segment that a lease writes to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::disk::{File, FileId, Files, Meta, Mode};
use crate::error::{Error, Result, if_present};
use crate::format::events::Chunk;
use crate::format::frame::{HEADER_BYTES, Kind};
use crate::format::framer::{Framer, Pen};
use crate::format::names::Folder;
use crate::read::view::Extent;

/// Frames are gathered into writes of about this size.
pub const WRITE_BYTES: usize = 1 << 20;

pub struct Tail {
    pub pen: Pen,
    pub path: PathBuf,
    pub file_id: FileId,
    /// Stays open while it has unsynced frames: closing it could lose their write-back error.
    pub file: Option<File>,
    pub segments: Arc<[u64]>,
    pub bytes_before: u64,
    /// The length of the file, which a trailer takes past the pen.
    pub len: u64,
    pub last_batch: Option<u64>,
}

impl Tail {
    /// Creates a segment with its opening frame. `before` is the one that it follows.
    pub fn create(files: &Files, path: PathBuf, mut pen: Pen, before: Opening<'_>) -> Result<Self> {
        let (frame, earlier, bytes_before) = match before {
            Opening::Head(payload) => (pen.plain_frame(Kind::Head, payload), &[][..], 0),
            Opening::After(tail) => {
                let bytes = tail.bytes_before + tail.pen.offset + HEADER_BYTES as u64;
                (pen.plain_frame(Kind::Start, &bytes.to_le_bytes()), &*tail.segments, bytes)
            }
        };
        let file = files.open(&path, Mode::Create)?;
        files.write(&file, &frame, 0)?;
        let (file_id, segments) =
            (file.meta()?.id, [earlier, &[pen.place.first_seq]].concat().into());
        Ok(Self {
            pen,
            path,
            file_id,
            file: Some(file),
            segments,
            bytes_before,
            len: pen.offset,
            last_batch: None,
        })
    }

    /// The pen for the segment that follows this one.
    pub fn next_pen(&self) -> Pen {
        let mut pen = Pen { offset: 0, synced: 0, ..self.pen };
        pen.place.first_seq = pen.state.count;
        pen
    }

    pub fn is_synced(&self) -> bool {
        self.pen.synced >= self.pen.offset
    }

    /// Fails unless the path still names this segment, and the session still has its first one.
    pub fn check(&self, files: &Files, folder: &Folder) -> Result<()> {
        self.check_meta(files.stat_own(&self.path)?)?;
        if self.pen.place.first_seq > 0 && files.stat_own(&folder.first_segment())?.is_none() {
            return Err(removed());
        }
        Ok(())
    }

    fn check_meta(&self, meta: Option<Meta>) -> Result<()> {
        let ours = meta.is_some_and(|meta| meta.id == self.file_id && meta.len >= self.pen.offset);
        if ours { Ok(()) } else { Err(removed()) }
    }

    /// The segment, if it still has all that was written to it.
    pub fn file(&mut self, files: &Files) -> Result<File> {
        if let Some(file) = &self.file {
            self.check_meta(Some(Meta { id: self.file_id, len: file.len_bytes()? }))?;
            return Ok(file.clone());
        }
        let file = if_present(files.open(&self.path, Mode::Write))?.ok_or_else(removed)?;
        self.check_meta(Some(file.meta()?))?;
        Ok(self.file.insert(file).clone())
    }

    /// Writes `chunks` as one batch, or nothing. `frames` is left with the bytes of the last write.
    pub fn write(
        &mut self,
        files: &Files,
        framer: Framer,
        chunks: &[Arc<Chunk>],
        frames: &mut Vec<u8>,
    ) -> Result<()> {
        let (file, mut pen, mut last_batch) = (self.file(files)?, self.pen, self.last_batch);
        let mut groups = framer.groups(chunks).peekable();
        while groups.peek().is_some() {
            let offset = pen.offset;
            frames.clear();
            while let Some(group) = groups.next_if(|_| frames.len() < WRITE_BYTES) {
                last_batch = Some(pen.offset);
                let kind = if groups.peek().is_some() { Kind::Part } else { Kind::Batch };
                framer.frame(&mut pen, kind, group, frames);
            }
            if let Err(error) = files.write(&file, frames, offset) {
                // This only gives the space back. A part of a batch is never read.
                if file.truncate(self.pen.offset).is_ok() {
                    self.len = self.pen.offset;
                }
                return Err(error);
            }
        }
        (self.pen, self.last_batch, self.len) = (pen, last_batch, self.len.max(pen.offset));
        Ok(())
    }

    /// Adds a trailer to a synced segment. It is a witness that nothing depends on, so one that
    /// cannot be written is left out.
    pub fn write_trailer(&mut self, files: &Files, kind: Kind) {
        let frame = self.pen.plain_frame(kind, &[]);
        if self.file(files).and_then(|file| files.write(&file, &frame, self.pen.offset)).is_ok() {
            self.len = self.len.max(self.pen.offset + frame.len() as u64);
        }
    }

    /// Follows a synced draft to the name that it was given.
    pub fn moved_to(&mut self, path: &Path) {
        (self.path, self.pen.synced, self.file) = (path.into(), self.pen.offset, None);
    }

    pub fn extent(&self) -> Extent {
        Extent {
            marker: self.pen.place.marker,
            segments: Arc::clone(&self.segments),
            size_bytes: self.bytes_before.saturating_add(self.len),
            end: self.pen.offset,
            state: self.pen.state,
            unsynced_batch: self.last_batch.filter(|_| !self.is_synced()),
            overlay: Arc::default(),
        }
    }
}

pub enum Opening<'a> {
    Head(&'a [u8]),
    After(&'a Tail),
}

fn removed() -> Error {
    Error::lost("its files were removed or replaced")
}
