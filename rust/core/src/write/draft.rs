//! Builds segments in the trash, and gives them their names only once they are whole and synced.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::failure::{Attempt, Failure};
use super::instance::Instance;
use super::tail::{Opening, Tail};
use crate::disk::{Barrier, File, Mode};
use crate::error::Result;
use crate::format::events::Chunk;
use crate::format::frame::{Head, Kind, Place};
use crate::format::framer::{Framer, Pen};
use crate::format::names::{self, Folder};
use crate::format::{LeaseId, State};
use crate::read::root::Root;

/// An entry of the trash, which is removed unless it has been renamed away.
pub struct Scratch<'a> {
    root: &'a Root,
    instance: &'a Instance,
    pub path: PathBuf,
    moved: bool,
}

impl<'a> Scratch<'a> {
    fn new(root: &'a Root, instance: &'a Instance) -> Self {
        Self { root, instance, path: instance.trash_entry(root), moved: false }
    }

    fn rename(&mut self, to: &Path) -> Result<()> {
        self.root.files.rename(&self.path, to).inspect(|()| self.moved = true)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if !self.moved && self.root.files.remove(&self.path).is_err() {
            self.instance.litter.lock().push(self.path.clone());
        }
    }
}

/// A session's folder in the making.
pub struct Draft<'a> {
    pub tail: Tail,
    pub scratch: Scratch<'a>,
}

impl<'a> Draft<'a> {
    pub fn begin(
        root: &'a Root,
        instance: &'a Instance,
        head: &Head,
        lease: LeaseId,
        time_us: u64,
    ) -> Result<Self> {
        let scratch = Scratch::new(root, instance);
        root.files.make_folder(&scratch.path)?;
        let place = Place { marker: root.files.random()?, first_seq: 0 };
        let state = State { time_us, ..State::default() };
        let pen = Pen { place, lease, offset: 0, state, synced: 0 };
        let path = scratch.path.join(names::segment_name(place));
        Ok(Self {
            tail: Tail::create(&root.files, path, pen, Opening::Head(&head.encode()))?,
            scratch,
        })
    }

    pub fn write(&mut self, framer: Framer, chunks: &[Arc<Chunk>]) -> Result<()> {
        let Root { files, config, .. } = self.scratch.root;
        let has_events = self.tail.pen.state.count > self.tail.pen.place.first_seq;
        if has_events && self.tail.pen.offset >= config.segment_bytes {
            self.tail.write_trailer(files, Kind::Seal);
            files.sync(&self.tail.file(files)?, Barrier::DraftFullSegment)?;
            let pen = self.tail.next_pen();
            let path = self.scratch.path.join(names::segment_name(pen.place));
            self.tail = Tail::create(files, path, pen, Opening::After(&self.tail))?;
        }
        // Nobody sees a draft before it is synced, so each batch vouches for those before it.
        self.tail.pen.synced = self.tail.pen.offset;
        self.tail.write(files, framer, chunks, &mut Vec::new())
    }
}

/// Makes drafts into durable sessions, with their syncs shared.
pub fn publish(root: &Root, drafts: Vec<(Result<Draft<'_>>, &Folder)>) -> Vec<Attempt<Tail>> {
    if drafts.is_empty() {
        return Vec::new();
    }
    let files = &root.files;
    let (drafts, folders): (Vec<_>, Vec<_>) = drafts.into_iter().unzip();
    let mut drafts: Vec<_> =
        drafts.into_iter().map(|draft| draft.map_err(Failure::Write)).collect();
    // Opened first: a session whose name cannot be synced must not get one.
    let sessions = files.open(&root.layout.sessions, Mode::Folder);
    sync_each(root, &mut drafts, Barrier::DraftSegment, |draft| {
        sessions.as_ref().map_err(Clone::clone)?;
        draft.tail.file(files).inspect(|_| draft.tail.file = None)
    });
    sync_each(root, &mut drafts, Barrier::DraftFolder, |draft| {
        files.open(&draft.scratch.path, Mode::Folder)
    });
    let rename = |(draft, folder): (Attempt<Draft<'_>>, &Folder)| {
        let Draft { mut tail, mut scratch } = draft?;
        scratch.rename(&folder.path).map_err(Failure::Write)?;
        tail.moved_to(&folder.segment(tail.pen.place));
        Ok(tail)
    };
    let tails: Vec<_> = drafts.into_iter().zip(folders).map(rename).collect();
    let named = match tails.iter().any(Attempt::is_ok) {
        true => sessions.and_then(|sessions| files.sync(&sessions, Barrier::SessionName)),
        false => Ok(()),
    };
    tails
        .into_iter()
        .map(|tail| tail.and_then(|tail| named.clone().map(|()| tail).map_err(Failure::Sync)))
        .collect()
}

/// Syncs one file of each draft that has not failed yet.
fn sync_each<'a>(
    root: &Root,
    drafts: &mut [Attempt<Draft<'a>>],
    barrier: Barrier,
    open: impl Fn(&mut Draft<'a>) -> Result<File>,
) {
    let mut opened = Vec::new();
    for entry in drafts.iter_mut() {
        match entry.as_mut().map(&open) {
            Ok(Ok(file)) => opened.push(file),
            Ok(Err(error)) => *entry = Err(Failure::Write(error)),
            Err(_) => {}
        }
    }
    let synced = root.files.sync_each(&opened, barrier);
    for (entry, synced) in drafts.iter_mut().filter(|entry| entry.is_ok()).zip(synced) {
        if let Err(error) = synced {
            *entry = Err(Failure::Sync(error));
        }
    }
}

/// Moves a tail that has just been synced on to a new segment.
pub fn roll(root: &Root, instance: &Instance, folder: &Folder, tail: &mut Tail) -> Attempt<()> {
    let files = &root.files;
    let mut scratch = Scratch::new(root, instance);
    let mut build = || {
        let parent = files.open(&folder.path, Mode::Folder)?;
        let mut next =
            Tail::create(files, scratch.path.clone(), tail.next_pen(), Opening::After(tail))?;
        files.sync(&next.file(files)?, Barrier::NextSegment)?;
        next.moved_to(&folder.segment(next.pen.place));
        scratch.rename(&next.path)?;
        Ok((parent, next))
    };
    let (parent, next) = build().map_err(Failure::Write)?;
    files.sync(&parent, Barrier::NextSegmentName).map_err(Failure::Sync)?;
    std::mem::replace(tail, next).write_trailer(files, Kind::Seal);
    Ok(())
}
