//! Operations on whole sessions: fork, replace, compact and delete. Each holds the session's lock.

use std::sync::Arc;

use super::draft::{self, Draft};
use super::instance::Claim;
use super::lease::Stored;
use super::writer::Writer;
use super::{collect, deletion, repair};
use crate::disk::Barrier;
use crate::error::{Error, Result};
use crate::format::frame::{Head, Kind, Place};
use crate::format::framer::Framer;
use crate::format::names::Folder;
use crate::format::{LeaseId, State, events};
use crate::read::end::{self, End, Purpose};
use crate::read::view::Position;
use crate::store::{NewSession, Store};

impl Store {
    /// Makes a durable session from the first `new.inherited` events of another.
    pub fn fork(&self, parent_id: &[u8], seen: Position, new: NewSession) -> Result<Writer> {
        let root = &*self.root;
        let claim = self.claim_unused(&new.id)?;
        let (head, lease, now_us) =
            (self.head_of(new)?, claim.instance.new_lease(), root.files.now_us());
        let mut draft = Draft::begin(root, &claim.instance, &head, lease, now_us)?;
        let framer = Framer::for_appends(root.config.frame_bytes);
        self.copy(parent_id, seen, head.inherited, &mut draft, framer)?;
        claim.instance.check(root)?;
        let mut tail =
            draft::publish(root, vec![(Ok(draft), &claim.folder)]).pop().ok_or(Error::Closed)??;
        tail.write_trailer(&root.files, Kind::Mark);
        tail.file = None;
        let state = tail.pen.state;
        let stored = Stored { tail: Some(tail), may_journal: true, ..Stored::default() };
        Ok(self.lease(lease, Arc::new(head), state, claim, stored))
    }

    /// Swaps a log that stands at `seen` for `count` encoded events, and erases the old ones.
    pub fn replace(
        &self,
        id: &[u8],
        seen: Position,
        bytes: &[u8],
        count: u64,
        date_us: Option<u64>,
    ) -> Result<bool> {
        let root = &*self.root;
        let Some((claim, end)) =
            self.claim_stored(id)?.filter(|(_, end)| end.info().position() == seen)
        else {
            return Ok(false);
        };
        let (identity, inherited) = (root.files.random()?, end.opened.head.inherited.min(count));
        // A millisecond on at least, whatever the clock says, so that backups can tell old from new.
        let later_us = root.files.now_us().max(end.extent.state.time_us.saturating_add(1000));
        let time_us = date_us.unwrap_or(later_us);
        let head = Head { identity, inherited, ..Head::clone(&end.opened.head) };
        let mut draft =
            Draft::begin(root, &claim.instance, &head, claim.instance.new_lease(), time_us)?;
        add(&mut draft, Framer::for_appends(root.config.frame_bytes), bytes, count)?;
        self.swap(&claim, end, draft)?;
        collect::erase(root, &claim)?;
        Ok(true)
    }

    /// Rewrites a log in large frames. `false` if that is how it stands.
    pub fn compact(&self, id: &[u8]) -> Result<bool> {
        let root = &*self.root;
        let (claim, end) = self.claim_stored(id)?.ok_or(Error::NotFound)?;
        if end.closed
            && end.opened.strays.is_empty()
            && end.opened.last.lease == LeaseId::COMPACTION
        {
            return Ok(false);
        }
        let info = end.info();
        let mut draft = Draft::begin(
            root,
            &claim.instance,
            &info.head,
            LeaseId::COMPACTION,
            info.state.time_us,
        )?;
        let framer = Framer::for_compaction(root.config.compact_frame_bytes);
        self.copy(id, info.position(), info.state.count, &mut draft, framer)?;
        if draft.tail.pen.state != info.state {
            return Err(Error::corrupt(
                &claim.folder.path,
                0,
                0,
                "the events do not match their digest",
            ));
        }
        self.swap(&claim, end, draft)?;
        Ok(true)
    }

    /// Erases a session, but with `seen` only if it stands exactly there.
    pub fn delete(&self, id: &[u8], seen: Option<Position>) -> Result<bool> {
        self.delete_in(self.root.layout.folder_of(id), seen, true)
    }

    /// Erases the session in the folder of this name, for when damage has destroyed its id.
    pub fn delete_folder(&self, name: &str) -> Result<bool> {
        let root = &*self.root;
        let Some(folder) = root.layout.folder_named(name) else { return Ok(false) };
        // One of the two is a copy made by hand, and the key's journal records may be the other's.
        let is_twin = |other: &Folder| other.key == folder.key && other.path != folder.path;
        let owns_key = !root.folders(b"")?.iter().any(is_twin);
        self.delete_in(folder, None, owns_key)
    }

    fn delete_in(&self, folder: Folder, seen: Option<Position>, owns_key: bool) -> Result<bool> {
        let root = &*self.root;
        root.check_format()?;
        if root.files.stat(&root.layout.sessions)?.is_none() {
            return Ok(false);
        }
        let claim = self.instance()?.claim(folder)?;
        if let Some(seen) = seen {
            match end::find(root, &claim.folder, Purpose::Read) {
                Ok(Some(end)) if end.info().position() == seen => {}
                Ok(_) | Err(Error::Corrupt(_)) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        let existed = root.exists(&claim.folder)?;
        deletion::delete(root, &claim)?;
        if owns_key {
            collect::erase(root, &claim)?;
        }
        self.inbox.post(|mail| mail.collect |= existed);
        Ok(existed)
    }

    /// Adds the first `count` events of a session to a draft.
    fn copy(
        &self,
        id: &[u8],
        seen: Position,
        count: u64,
        draft: &mut Draft<'_>,
        framer: Framer,
    ) -> Result<()> {
        let mut slice = self.read(id, 0, count, seen)?;
        loop {
            add(draft, framer, &slice.bytes, slice.seqs.end - slice.seqs.start)?;
            let Some(cursor) = slice.more else { return Ok(()) };
            slice = self.read_more(cursor)?;
        }
    }

    /// Puts a draft in place of a session's segments. Renaming it over the first one commits.
    fn swap(&self, claim: &Claim, mut old: End, mut draft: Draft<'_>) -> Result<()> {
        let (root, folder) = (&*self.root, &claim.folder);
        let files = &root.files;
        files.sync(&draft.tail.file(files)?, Barrier::ReplacementSegment)?;
        claim.instance.check(root)?;
        // After this the old log needs no journal, should a power cut undo the swap.
        repair::take_over(root, claim, &mut old)?;
        draft.rename_into(folder)?;
        files.sync_folder(&folder.path, Barrier::Replacement)?;
        draft.tail.write_trailer(files, Kind::Close);
        self.inbox.post(|mail| mail.collect = true);
        for &first_seq in old.extent.segments.iter().skip(1) {
            files.remove(&folder.segment(Place { marker: old.extent.marker, first_seq }))?;
        }
        files.sync_folder(&folder.path, Barrier::ReplacedSegments)
    }
}

fn add(draft: &mut Draft<'_>, framer: Framer, bytes: &[u8], count: u64) -> Result<()> {
    let state: State = draft.tail.pen.state;
    let chunks = events::split(bytes, count, state, framer.frame_bytes).ok_or_else(|| {
        Error::corrupt(&draft.tail.path, 0, state.count, "an event cannot be decoded")
    })?;
    chunks.into_iter().try_for_each(|chunk| draft.write(framer, &[Arc::new(chunk)]))
}
