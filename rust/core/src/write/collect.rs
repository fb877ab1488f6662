//! Removes what dead instances and erased sessions have left in the journals and the trash.

use std::collections::BTreeMap;

use super::deletion;
use super::instance::Claim;
use super::tail::WRITE_BYTES;
use crate::disk::{Barrier, Mode};
use crate::error::Result;
use crate::format::names::{Folder, Key, Numbered, Trash};
use crate::format::record::Record;
use crate::read::root::Root;
use crate::read::window::Window;
use crate::read::{end, journals};

/// Removes dead instances' trash, and those of their journals that no session needs any more.
pub fn collect(root: &Root) -> Result<()> {
    remove_trash(root, &dead_trash(root)?)?;
    let mut folders = None;
    for journal in journals::list(root)? {
        if root.is_alive(journal.instance)? {
            continue;
        }
        // Listed after the instance is known to be dead, so that none of its sessions is missed.
        folders.take_if(|(listed_for, _)| *listed_for != journal.instance);
        let (_, folders) = match &mut folders {
            Some(folders) => folders,
            none => none.insert((journal.instance, by_key(root.folders(b"")?))),
        };
        // A session that cannot be read keeps its journal, and no other.
        if is_needed(root, journal, folders).is_ok_and(|needed| !needed) {
            // A folder may have been removed by hand, and a power cut could still bring it back.
            root.files.sync_folder(&root.layout.sessions, Barrier::Collection)?;
            root.files.remove(&root.layout.journal(journal))?;
        }
    }
    Ok(())
}

fn by_key(folders: Vec<Folder>) -> BTreeMap<Key, Folder> {
    folders.into_iter().map(|folder| (folder.key, folder)).collect()
}

fn is_needed(root: &Root, journal: Numbered, folders: &BTreeMap<Key, Folder>) -> Result<bool> {
    let Some((_, index)) = journals::open(root, journal, Mode::Read)? else { return Ok(false) };
    for (key, records) in &index.records {
        let Some(folder) = folders.get(key) else { continue };
        let lease = end::unclosed_lease(root, folder)?;
        // Or a power cut could undo a delete, and bring the session back without its journal.
        if lease.is_none() && !root.exists(folder)? {
            deletion::clear(root, folder)?;
        }
        let lease = lease.filter(|lease| lease.instance == journal.instance);
        if lease.is_some_and(|lease| records.iter().any(|record| record.token == lease.token)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn dead_trash(root: &Root) -> Result<Vec<Trash>> {
    let mut dead = Vec::new();
    for name in root.files.list(&root.layout.trash)? {
        if let Some(entry) = root.layout.trash_named(&name)
            && !root.is_alive(entry.name.instance)?
        {
            dead.push(entry);
        }
    }
    Ok(dead)
}

fn remove_trash(root: &Root, entries: &[Trash]) -> Result<()> {
    // A folder that cannot be cleared keeps its note, and holds up no other session.
    let is_finished = |entry: &&Trash| {
        entry.deleting.as_ref().is_none_or(|folder| deletion::finish(root, folder).is_ok())
    };
    let mut finished = entries.iter().filter(is_finished);
    finished.try_for_each(|entry| root.files.remove(&root.layout.trash_path(entry)))
}

/// Wipes every copy of a session's events outside its folder, once it is durably deleted or
/// replaced.
pub fn erase(root: &Root, claim: &Claim) -> Result<()> {
    for journal in journals::list(root)? {
        erase_records(root, journal, claim.folder.key)?;
    }
    let litter = claim.instance.litter.lock().clone();
    remove_trash(root, &[dead_trash(root)?, litter.clone()].concat())?;
    let is_removed = |entry: &Trash| litter.iter().any(|removed| removed.name == entry.name);
    claim.instance.litter.lock().retain(|entry| !is_removed(entry));
    root.files.sync_folder(&root.layout.journals, Barrier::ErasedJournals)?;
    root.files.sync_folder(&root.layout.trash, Barrier::ErasedTrash)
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
