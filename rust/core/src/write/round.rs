//! A commit round: makes several leases durable, by the journal or by syncing each segment.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::checkpoint::{Checkpoints, Covered};
use super::draft::{self, Draft};
use super::failure::{Attempt, Failure};
use super::inbox::Inbox;
use super::instance::Instance;
use super::journal::Journal;
use super::lease::{Lease, Stored};
use super::tail::WRITE_BYTES;
use super::turn::Turn;
use crate::disk::Barrier;
use crate::error::{Error, Result};
use crate::format::frame::Kind;
use crate::format::framer::Framer;
use crate::pool::Pool;
use crate::read::root::Root;

/// With this many journals waiting for their checkpoints, sessions sync directly.
const CHECKPOINTS_MAX: usize = 2;

pub struct Rounds {
    pub root: Arc<Root>,
    pub inbox: Arc<Inbox>,
    pub journal: Option<Journal>,
    pub checkpoints: Checkpoints,
    /// Leases that need another round.
    pub again: Vec<Arc<Lease>>,
    /// Leases that wait for a checkpoint's sync to end.
    pub blocked: Vec<Arc<Lease>>,
    /// Leases whose write failed, and why.
    pub unwritten: Vec<(Arc<Lease>, Error)>,
    /// Whether a dead journal may have become needless.
    pub superseded: bool,
    open_segments: usize,
    /// Since when, and how often, a lone session has synced where a journal would have served.
    lone_syncs: (Duration, u32),
    framer: Framer,
    helper: Pool,
    frames: Vec<u8>,
}

impl Rounds {
    pub fn new(root: Arc<Root>, inbox: Arc<Inbox>) -> Self {
        Self {
            framer: Framer::for_appends(root.config.frame_bytes),
            helper: Pool::new("sessionwal-zstd", 1),
            root,
            inbox,
            journal: None,
            checkpoints: Checkpoints::default(),
            again: Vec::new(),
            blocked: Vec::new(),
            unwritten: Vec::new(),
            superseded: false,
            open_segments: 0,
            lone_syncs: (Duration::ZERO, 0),
            frames: Vec::new(),
        }
    }

    /// `leases` must have none twice.
    pub fn run(&mut self, leases: Vec<Arc<Lease>>, now: Duration) {
        let mut turns: Vec<_> = leases.into_iter().filter_map(Turn::take).collect();
        turns.retain(|turn| turn.is_awaited() || !turn.chunks.is_empty());
        self.check_locks(&mut turns);
        self.share_compression(&turns);
        let mut spare = self.root.config.open_segments_max.saturating_sub(self.open_segments);
        let (mut shared, mut direct): (Vec<_>, Vec<_>) =
            turns.into_iter().partition(|turn| self.suits_journal(turn, &mut spare));
        if !shared.is_empty() && self.open_journal(&shared, now) {
            self.commit_by_journal(shared);
        } else {
            direct.append(&mut shared);
        }
        let (new, stored): (Vec<_>, Vec<_>) =
            direct.into_iter().partition(|turn| turn.lease.stored.lock().tail.is_none());
        let fan_out = self.root.config.fan_out;
        groups(stored, fan_out).for_each(|group| self.commit_directly(group));
        groups(new, fan_out).for_each(|group| self.commit_new(group));
    }

    /// Has a second thread compress the round's frames from the last, as this one does from the first.
    fn share_compression(&self, turns: &[Turn]) {
        if turns.iter().map(|turn| turn.bytes).sum::<usize>()
            < self.root.config.shared_compression_bytes
        {
            return;
        }
        let framer = self.framer;
        let groups = turns.iter().flat_map(|turn| framer.groups(&turn.chunks));
        let alone = groups.filter_map(|group| {
            group.first().filter(|chunk| group.len() == 1 && framer.compresses(&chunk.bytes))
        });
        // Weak, so that a helper that lags keeps no events in memory.
        let chunks: Vec<_> = alone.skip(1).map(Arc::downgrade).collect();
        if !chunks.is_empty() {
            let _ = self.helper.spawn(chunks, move |chunks| {
                for chunk in chunks.iter().rev().map_while(Weak::upgrade) {
                    framer.prepare(&chunk);
                }
            });
        }
    }

    fn suits_journal(&self, turn: &Turn, spare_descriptors: &mut usize) -> bool {
        let stored = turn.lease.stored.lock();
        let suits = stored.may_journal
            && turn.failure.is_none()
            && !turn.closing
            && turn.bytes <= self.root.config.journaled_bytes_max
            && stored
                .tail
                .as_ref()
                .is_some_and(|tail| tail.pen.offset < self.root.config.segment_bytes);
        // With nothing new it is durable as it stands, and only its files are checked.
        if !suits || stored.holds_descriptor || turn.chunks.is_empty() {
            return suits;
        }
        spare_descriptors.checked_sub(1).inspect(|&left| *spare_descriptors = left).is_some()
    }

    /// Whether these turns have a journal, or need none.
    fn open_journal(&mut self, turns: &[Turn], now: Duration) -> bool {
        let config = &self.root.config;
        let mut writing =
            turns.iter().filter(|turn| !turn.chunks.is_empty()).map(|turn| &turn.lease.instance);
        let Some(instance) = writing.next() else { return true };
        let several = writing.clone().next().is_some();
        if writing.any(|other| other.id != instance.id) {
            return false;
        }
        if let Some(journal) = &self.journal {
            return journal.name.instance == instance.id;
        }
        let (since, syncs) = &mut self.lone_syncs;
        (*since, *syncs) = if now < *since + config.journal_age {
            (*since, syncs.saturating_add(1))
        } else {
            (now, 1)
        };
        if (several || *syncs > config.lone_syncs_max) && self.checkpoints.len() < CHECKPOINTS_MAX {
            self.journal = Journal::create(&self.root, instance, now).ok();
        }
        self.journal.is_some()
    }

    pub fn retire_journal(&mut self) {
        if let Some(journal) = self.journal.take() {
            self.checkpoints.push(journal);
        }
    }

    fn commit_by_journal(&mut self, mut turns: Vec<Turn>) {
        for turn in &mut turns {
            let lease = Arc::clone(&turn.lease);
            let mut stored = lease.stored.lock();
            let Some(pen) = stored.tail.as_ref().map(|tail| tail.pen) else { continue };
            if self.write(turn, &mut stored)
                && let Some(journal) = &mut self.journal
            {
                journal.add(&lease, &pen, &self.frames);
                if stored.journal.replace(journal.name.number) != Some(journal.name.number) {
                    journal.leases.push(Arc::clone(&lease));
                }
            }
        }
        let journal = self.journal.as_mut().filter(|journal| journal.uncommitted_bytes() > 0);
        if journal.is_none_or(|journal| journal.commit(&self.root).is_ok()) {
            return self.settle(turns);
        }
        self.retire_journal();
        let (failed, written): (Vec<_>, Vec<_>) =
            turns.into_iter().partition(|turn| turn.failure.is_some());
        self.settle(failed);
        for turn in written {
            let mut stored = turn.lease.stored.lock();
            stored.may_journal = false;
            count_descriptor(&mut self.open_segments, &mut stored);
            drop(stored);
            self.again.push(turn.postpone(&self.inbox));
        }
    }

    fn commit_directly(&mut self, turns: Vec<Turn>) {
        let (blocked, mut turns): (Vec<_>, Vec<_>) =
            turns.into_iter().partition(|turn| turn.lease.stored.lock().being_synced);
        self.blocked.extend(blocked.into_iter().map(|turn| turn.postpone(&self.inbox)));
        let (mut syncing, mut files) = (Vec::new(), Vec::new());
        for turn in &mut turns {
            let lease = Arc::clone(&turn.lease);
            let mut stored = lease.stored.lock();
            self.write(turn, &mut stored);
            // After a failed write too: a lease that closes leaves nothing to its journal.
            let tail = stored.tail.as_ref().filter(|tail| !tail.is_synced() && !turn.is_lost());
            if let Some(file) = tail.and_then(|tail| tail.file.clone()) {
                files.push(file);
                syncing.push(turn);
            }
        }
        for (turn, synced) in
            syncing.into_iter().zip(self.root.files.sync_each(&files, Barrier::Segment))
        {
            if let Err(failure) =
                synced.map_err(Failure::Sync).and_then(|()| self.after_direct_sync(&turn.lease))
            {
                turn.fail(failure);
            }
        }
        self.settle(turns);
    }

    fn after_direct_sync(&self, lease: &Lease) -> Attempt<()> {
        let stored = &mut *lease.stored.lock();
        let Some(tail) = &mut stored.tail else { return Ok(()) };
        tail.pen.synced = tail.pen.offset;
        (stored.may_journal, stored.journal) = (true, None);
        if tail.pen.offset < self.root.config.segment_bytes {
            return Ok(());
        }
        match draft::roll(&self.root, &lease.instance, &lease.folder, tail) {
            // The segment just grows on, until the next try.
            Err(Failure::Write(_)) => Ok(()),
            rolled => rolled,
        }
    }

    fn commit_new(&mut self, mut turns: Vec<Turn>) {
        let root = Arc::clone(&self.root);
        let mut storing: Vec<_> =
            turns.iter_mut().filter(|turn| turn.touched && turn.failure.is_none()).collect();
        let drafts = storing.iter().map(|Turn { lease, chunks, .. }| {
            let created_us = lease.queue.lock().extent.state.time_us;
            let mut draft = Draft::begin(&root, &lease.instance, &lease.head, lease.id, created_us);
            if let Ok(Err(error)) = draft.as_mut().map(|draft| draft.write(self.framer, chunks)) {
                draft = Err(error);
            }
            (draft, &lease.folder)
        });
        let drafts: Vec<_> = drafts.collect();
        let tails = draft::publish(&root, drafts);
        for (turn, tail) in storing.iter_mut().zip(tails) {
            match tail {
                Ok(tail) => {
                    let mut stored = turn.lease.stored.lock();
                    (stored.tail, stored.may_journal) = (Some(tail), true);
                }
                Err(Failure::Write(error)) if error.is_missing_file() => {
                    turn.fail(Failure::Write(Error::lost("the store's folders were removed")));
                }
                Err(failure) => turn.fail(failure),
            }
        }
        self.settle(turns);
    }

    /// Writes the turn's events to the segment. `true` if there are new frames.
    fn write(&mut self, turn: &mut Turn, stored: &mut Stored) -> bool {
        let wanted = turn.failure.is_none() && !turn.chunks.is_empty();
        let Some(tail) = stored.tail.as_mut().filter(|_| wanted) else { return false };
        stored.closed_on_disk = false;
        let written = tail.write(&self.root.files, self.framer, &turn.chunks, &mut self.frames);
        if self.frames.capacity() > 4 * WRITE_BYTES
            && turn.bytes > self.root.config.journaled_bytes_max
        {
            self.frames = Vec::new();
        }
        written.map_err(|error| turn.fail(Failure::Write(error))).is_ok()
    }

    /// Runs before writing, so that nothing is written unlocked, and again before acknowledging,
    /// so that nobody else can have taken over in between.
    fn check_locks(&self, turns: &mut [Turn]) {
        let mut checked: Option<(Arc<Instance>, Result<()>)> = None;
        for turn in turns.iter_mut().filter(|turn| turn.touched || !turn.closing) {
            let instance = &turn.lease.instance;
            checked.take_if(|(last, _)| last.id != instance.id);
            let (_, result) =
                checked.get_or_insert_with(|| (Arc::clone(instance), instance.check(&self.root)));
            if let Err(error) = result {
                turn.fail(Failure::Write(error.clone()));
            }
        }
    }

    fn settle(&mut self, mut turns: Vec<Turn>) {
        self.check_locks(&mut turns);
        turns.into_iter().for_each(|turn| self.settle_one(turn));
    }

    fn settle_one(&mut self, mut turn: Turn) {
        let lease = Arc::clone(&turn.lease);
        let stored = &mut *lease.stored.lock();
        if let Some(tail) = stored.tail.as_ref().filter(|_| turn.touched)
            && let Err(error) = tail.check(&self.root.files, &lease.folder)
        {
            turn.fail(Failure::Write(error));
        }
        if let Some(tail) = &mut stored.tail
            && (tail.is_synced() && !turn.closing || turn.is_lost())
        {
            if turn.failure.is_none() && !turn.chunks.is_empty() {
                // Only a later mark can tell damage to the frames just synced from a tear.
                tail.write_trailer(&self.root.files, Kind::Mark);
            }
            tail.file = None;
        }
        // Whatever kept a closing lease from syncing, its journal must outlive it.
        if let Some(Failure::Write(error)) = &turn.failure
            && turn.closing
            && stored.journal.is_some()
        {
            turn.fail(Failure::Sync(error.clone()));
        }
        self.superseded |=
            (stored.may_journal || turn.closing) && std::mem::take(&mut stored.recovered);
        let unwritten = turn.settle(&self.root, &self.inbox, stored);
        count_descriptor(&mut self.open_segments, stored);
        self.unwritten.extend(unwritten.map(|error| (Arc::clone(&lease), error)));
    }

    /// Takes the result of a checkpoint's sync.
    pub fn checkpointed(&mut self, Covered { lease, len, .. }: Covered, synced: Result<()>) {
        let mut guard = lease.stored.lock();
        let stored = &mut *guard;
        stored.being_synced = false;
        let Some(tail) = stored.tail.as_mut().filter(|tail| tail.file.is_some()) else { return };
        if let Err(error) = synced {
            drop(guard);
            return self.lose(lease, Failure::Sync(error));
        }
        tail.pen.synced = len;
        if tail.is_synced() {
            // Without its journal, only a later mark can tell damage to these frames from a tear.
            if lease.instance.check(&self.root).is_ok() {
                tail.write_trailer(&self.root.files, Kind::Mark);
            }
            (tail.file, stored.journal) = (None, None);
            lease.queue.lock().extent = tail.extent();
        }
        count_descriptor(&mut self.open_segments, stored);
    }

    pub fn lose(&mut self, lease: Arc<Lease>, failure: Failure) {
        if let Some(mut turn) = Turn::take(lease) {
            turn.fail(failure);
            self.settle_one(turn);
        }
    }
}

fn count_descriptor(open_segments: &mut usize, stored: &mut Stored) {
    let holds = stored.tail.as_ref().is_some_and(|tail| tail.file.is_some());
    *open_segments += usize::from(holds);
    *open_segments -= usize::from(std::mem::replace(&mut stored.holds_descriptor, holds));
}

fn groups(turns: Vec<Turn>, size: usize) -> impl Iterator<Item = Vec<Turn>> {
    let mut turns = turns.into_iter();
    std::iter::from_fn(move || {
        Some(turns.by_ref().take(size).collect::<Vec<_>>()).filter(|group| !group.is_empty())
    })
}
