//! Takes over a stored session: makes what its last writer left durable, and cuts the rest.

use super::instance::Claim;
use super::tail::Tail;
use crate::disk::{Barrier, File, Mode};
use crate::error::{Error, Result};
use crate::format::frame::Kind;
use crate::format::framer::Pen;
use crate::read::end::{self, End};
use crate::read::root::Root;

/// Gives the tail for a new lease.
pub fn take_over(root: &Root, claim: &Claim, end: &mut End) -> Result<Tail> {
    // On an overlay filesystem, opening a file to write it is what makes the file that is written.
    let file = root.files.open(end.opened.segment.path(), Mode::Write)?;
    if !end.closed {
        recover(root, claim, end, &file)?;
    }
    // A replacement's name is durable by now, so the segments that it replaced can go.
    for &stray in &end.opened.strays {
        root.files.remove(&claim.folder.segment(stray))?;
    }
    let (segment, offset) = (&end.opened.segment, end.extent.end);
    let lease = claim.instance.new_lease();
    let mut tail = Tail {
        pen: Pen { place: segment.place, lease, offset, state: end.extent.state, synced: offset },
        path: segment.path().into(),
        file_id: file.meta()?.id,
        file: Some(file),
        segments: end.extent.segments.clone(),
        bytes_before: end.opened.bytes_before,
        len: if end.closed { segment.meta.len } else { offset },
        last_batch: None,
    };
    if !end.closed {
        tail.write_trailer(&root.files, Kind::Mark);
    }
    tail.file = None;
    Ok(tail)
}

fn recover(root: &Root, claim: &Claim, end: &mut End, file: &File) -> Result<()> {
    let (files, segment) = (&root.files, &mut end.opened.segment);
    // Even intact frames are written again: after a failed sync the cache has what the disk lacks.
    let (offset, state) = end.unsynced;
    let rewrite =
        |frame: &[u8], at| if at < end.extent.end { files.write(file, frame, at) } else { Ok(()) };
    let batch = end::verify(segment, end.opened.last.lease, offset, state, rewrite)?;
    if batch.map(|batch| batch.offset) != end.extent.unsynced_batch {
        return Err(Error::os("read the same bytes twice from", file.path(), libc::EIO));
    }
    file.truncate(end.extent.end)?;
    files.sync(file, Barrier::RecoveredSegment)?;
    files.sync_folder(&claim.folder.path, Barrier::RecoveredFolder)?;
    files.sync_folder(&root.layout.sessions, Barrier::RecoveredName)
}
