//! Removes what dead instances and erased sessions have left in the journals and the trash.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::instance::Claim;
use super::tail::WRITE_BYTES;
use crate::disk::{Barrier, Mode};
use crate::error::Result;
use crate::format::names::{Folder, Key, Numbered};
use crate::format::record::Record;
use crate::read::root::Root;
use crate::read::window::Window;
use crate::read::{end, journals};

/// Removes dead instances' trash, and those of their journals that no session needs any more.
pub fn collect(root: &Root) -> Result<()> {
    let mut garbage = dead_trash(root)?;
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
            garbage.push(root.layout.journal(journal));
        }
    }
    remove(root, &garbage)
}

fn by_key(folders: Vec<Folder>) -> BTreeMap<Key, Folder> {
    folders.into_iter().map(|folder| (folder.key, folder)).collect()
}

fn is_needed(root: &Root, journal: Numbered, folders: &BTreeMap<Key, Folder>) -> Result<bool> {
    let Some((_, index)) = journals::open(root, journal, Mode::Read)? else { return Ok(false) };
    for (key, records) in &index.records {
        let Some(folder) = folders.get(key) else { continue };
        let lease =
            end::unclosed_lease(root, folder)?.filter(|lease| lease.instance == journal.instance);
        if lease.is_some_and(|lease| records.iter().any(|record| record.token == lease.token)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn dead_trash(root: &Root) -> Result<Vec<PathBuf>> {
    let mut dead = Vec::new();
    for entry in
        root.files.list(&root.layout.trash)?.iter().filter_map(|name| Numbered::of_trash(name))
    {
        if !root.is_alive(entry.instance)? {
            dead.push(root.layout.trash_entry(entry));
        }
    }
    Ok(dead)
}

fn remove(root: &Root, garbage: &[PathBuf]) -> Result<()> {
    if !garbage.is_empty() {
        // A killed delete may have left its rename unsynced, and a power cut would then bring the
        // session back without its files or its journal.
        root.files.sync_folder(&root.layout.sessions, Barrier::Collection)?;
    }
    garbage.iter().try_for_each(|path| root.files.remove(path))
}

/// Wipes every copy of a session's events outside its folder, once it is durably deleted or
/// replaced.
pub fn erase(root: &Root, claim: &Claim) -> Result<()> {
    for journal in journals::list(root)? {
        erase_records(root, journal, claim.folder.key)?;
    }
    let litter = claim.instance.litter.lock().clone();
    remove(root, &[dead_trash(root)?, litter.clone()].concat())?;
    claim.instance.litter.lock().retain(|path| !litter.contains(path));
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
