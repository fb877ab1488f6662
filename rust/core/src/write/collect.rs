//! Removes what dead instances and erased sessions have left in the journals and the trash.

use std::collections::BTreeMap;

use super::tail::WRITE_BYTES;
use crate::disk::{Barrier, Mode};
use crate::error::{Result, if_present};
use crate::format::LeaseId;
use crate::format::names::{Folder, Key, Numbered};
use crate::format::record::Record;
use crate::read::root::Root;
use crate::read::window::Window;
use crate::read::{end, journals};

/// Removes dead instances' trash, and those of their journals that no session needs any more.
pub fn collect(root: &Root) -> Result<()> {
    collect_trash(root)?;
    let mut folders = None;
    for journal in journals::list(root)? {
        if root.is_alive(journal.instance)? {
            continue;
        }
        let folders = match &mut folders {
            Some(folders) => folders,
            none => none.insert(
                root.folders(b"")?.into_iter().map(|folder| (folder.key, folder)).collect(),
            ),
        };
        // A session that cannot be read keeps its journal, and no other.
        let _ = collect_journal(root, journal, folders);
    }
    Ok(())
}

fn collect_journal(root: &Root, journal: Numbered, folders: &BTreeMap<Key, Folder>) -> Result<()> {
    let Some((_, index)) = journals::open(root, journal, Mode::Read)? else { return Ok(()) };
    let stored =
        || index.records.iter().filter_map(|(key, records)| Some((folders.get(key)?, records)));
    for (folder, records) in stored() {
        let lease = end::unclosed_lease(root, folder)?;
        if records.iter().any(|record| {
            lease == Some(LeaseId { instance: journal.instance, token: record.token })
        }) {
            return Ok(());
        }
    }
    // A killed delete or replace may have left its rename unsynced, and a power cut would bring
    // back a lease that needs this journal.
    for (folder, _) in stored() {
        if_present(root.files.sync_folder(&folder.path, Barrier::CollectedFolder))?;
    }
    root.files.sync_folder(&root.layout.sessions, Barrier::CollectedName)?;
    root.files.remove(&root.layout.journal(journal))
}

fn collect_trash(root: &Root) -> Result<()> {
    let Root { files, layout, .. } = root;
    let mut dead = Vec::new();
    for entry in files.list(&layout.trash)?.iter().filter_map(|name| Numbered::of_trash(name)) {
        if !root.is_alive(entry.instance)? {
            dead.push(entry);
        }
    }
    if !dead.is_empty() {
        files.sync_folder(&layout.sessions, Barrier::CollectedTrash)?;
    }
    dead.into_iter().try_for_each(|entry| files.remove(&layout.trash_entry(entry)))
}

/// Wipes every copy of a session's events outside its folder. The caller holds its lock, and has
/// durably deleted or replaced it.
pub fn erase(root: &Root, key: Key) -> Result<()> {
    let Root { files, layout, .. } = root;
    for journal in journals::list(root)? {
        erase_records(root, journal, key)?;
    }
    collect_trash(root)?;
    if_present(files.sync_folder(&layout.journals, Barrier::ErasedJournals))?;
    files.sync_folder(&layout.trash, Barrier::ErasedTrash)
}

fn erase_records(root: &Root, journal: Numbered, key: Key) -> Result<()> {
    let dead = !root.is_alive(journal.instance)?;
    let Some((file, index)) = journals::open(root, journal, Mode::Write)? else { return Ok(()) };
    let mut window = Window::new(file.clone(), file.meta()?.len);
    let mut ranges: Vec<_> =
        index.records.get(&key).into_iter().flatten().map(Record::bytes_range).collect();
    // Nobody can tell whose bytes lie in a gap. In a living journal they are the next record.
    for gap in index.gaps.iter().filter(|_| dead) {
        for piece in gap
            .clone()
            .step_by(WRITE_BYTES)
            .map(|start| start..gap.end.min(start + WRITE_BYTES as u64))
        {
            let has_bytes = window.bytes(piece.clone())?.iter().any(|&byte| byte != 0);
            ranges.extend(has_bytes.then_some(piece));
        }
    }
    for range in &ranges {
        let len = range.end.min(window.len).saturating_sub(range.start);
        root.files.write(&file, &vec![0; len as usize], range.start)?;
    }
    if ranges.is_empty() { Ok(()) } else { root.files.sync(&file, Barrier::ErasedRecords) }
}
