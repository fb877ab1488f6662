//! Gives a store its threads: one that commits, one for checkpoints, and a few for operations.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use crate::disk::{IoMode, OsDisk};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::write::inbox::Inbox;
use crate::{Committer, Config, Done, Lock, Store};

const WORKERS_MAX: usize = 4;

pub struct Runtime {
    store: Arc<Store>,
    disk: Arc<OsDisk>,
    /// `None` once its thread has started.
    committer: Arc<Lock<Option<Committer>>>,
    commit_thread: Pool,
    workers: Pool,
    /// Makes a second `shutdown` wait for the first.
    shutting_down: Lock<()>,
}

impl Runtime {
    /// Starts no thread and opens no file.
    pub fn new(path: &Path, mode: IoMode) -> Self {
        let disk = Arc::new(OsDisk::new(mode));
        let (store, committer) = Store::new(disk.clone(), path, Config::default());
        Self {
            store: Arc::new(store),
            disk,
            committer: Arc::new(Lock::new(Some(committer))),
            commit_thread: Pool::new("sessionwal-commit", 1),
            workers: Pool::new("sessionwal-work", WORKERS_MAX),
            shutting_down: Lock::default(),
        }
    }

    /// Runs an operation that only reads. If it cannot be run, `done` is dropped.
    pub fn read<T: 'static>(
        &self,
        operation: impl FnOnce(&Store) -> Result<T> + Send + 'static,
        done: Done<T>,
    ) {
        let store = Arc::clone(&self.store);
        let _ = self.workers.spawn(move || done(operation(&store)));
    }

    /// Runs an operation that needs the committer.
    pub fn write<T: 'static>(
        &self,
        operation: impl FnOnce(&Store) -> Result<T> + Send + 'static,
        done: Done<T>,
    ) {
        if self.committer.lock().is_some() {
            let (slot, inbox) = (Arc::clone(&self.committer), Arc::clone(&self.store.inbox));
            let commit = move || {
                let committer = slot.lock().take();
                committer.into_iter().for_each(|committer| commit(committer, &inbox));
            };
            if self.commit_thread.spawn(commit).is_err() {
                return done(Err(Error::os(
                    "start a thread for",
                    &self.store.root.layout.root,
                    libc::EAGAIN,
                )));
            }
        }
        self.read(operation, done);
    }

    /// For what does not touch the disk.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Finishes what has been started, closes every lease, and ends every thread.
    pub fn shutdown(&self) {
        let _only_one = self.shutting_down.lock();
        self.workers.shutdown();
        self.store.stop();
        self.commit_thread.shutdown();
        self.store.unlock();
        self.disk.shutdown();
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.shutdown();
    }
}

fn commit(mut committer: Committer, inbox: &Inbox) {
    let (started, background) = (Instant::now(), Pool::new("sessionwal-check", 1));
    loop {
        match catch_unwind(AssertUnwindSafe(|| committer.step(started.elapsed()))) {
            Ok(Some(job)) => background.spawn_or_run(|| job.run()),
            Ok(None) => {}
            Err(_) => committer.give_up(),
        }
        if committer.has_ended() {
            return;
        }
        inbox.wait(committer.due().map(|due| due.saturating_sub(started.elapsed())));
    }
}
