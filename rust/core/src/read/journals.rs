//! Finds the records in journals.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::root::Root;
use super::window::Window;
use crate::Lock;
use crate::disk::{File, Mode};
use crate::error::{Result, if_present};
use crate::format::LeaseId;
use crate::format::names::{Key, Numbered};
use crate::format::record::{HEADER_BYTES, Record};

#[derive(Default)]
pub struct Index {
    pub records: BTreeMap<Key, Vec<Record>>,
    /// What lies outside every record: zeros, or the rest of a record whose header was torn.
    pub gaps: Vec<Range<u64>>,
}

/// A dead instance's headers never change, so thousands of its sessions cost one pass over them.
pub type IndexCache = Lock<HashMap<Numbered, Arc<Index>>>;

/// A record, and its bytes if they are intact.
pub type Loaded = (Record, Option<Vec<u8>>);

pub fn list(root: &Root) -> Result<Vec<Numbered>> {
    let names = root.files.list(&root.layout.journals)?;
    let mut journals: Vec<_> = names.iter().filter_map(|name| Numbered::of_journal(name)).collect();
    journals.sort_unstable();
    root.dead_journals.lock().retain(|journal, _| journals.binary_search(journal).is_ok());
    Ok(journals)
}

/// Opens a journal, unless it has been removed meanwhile.
pub fn open(root: &Root, journal: Numbered, mode: Mode) -> Result<Option<(File, Arc<Index>)>> {
    let Some(file) = if_present(root.files.open(&root.layout.journal(journal), mode))? else {
        return Ok(None);
    };
    if let Some(index) = root.dead_journals.lock().get(&journal) {
        return Ok(Some((file, Arc::clone(index))));
    }
    let dead = root.is_alive(journal.instance).is_ok_and(|alive| !alive);
    let index = Arc::new(index(&file, journal)?);
    if dead {
        root.dead_journals.lock().insert(journal, Arc::clone(&index));
    }
    Ok(Some((file, index)))
}

fn index(file: &File, journal: Numbered) -> Result<Index> {
    let mut window = Window::new(file.clone(), file.meta()?.len);
    let decode = |bytes: &[u8], position| Record::decode(bytes, journal, position);
    let (mut index, mut position) = (Index::default(), 0);
    while let Some(record) =
        window.find(journal.instance, HEADER_BYTES, position..u64::MAX, decode)?
    {
        index.gaps.extend((position < record.position).then_some(position..record.position));
        position = record.bytes_range().end;
        index.records.entry(record.key).or_default().push(record);
    }
    index.gaps.push(position..window.len.max(position));
    Ok(index)
}

/// Every record of one lease.
pub fn load(root: &Root, key: Key, lease: LeaseId) -> Result<Vec<Loaded>> {
    let mut loaded = Vec::new();
    for journal in list(root)?.into_iter().filter(|journal| journal.instance == lease.instance) {
        let Some((file, index)) = open(root, journal, Mode::Read)? else { continue };
        let mut window = Window::new(file.clone(), file.meta()?.len);
        for &record in index
            .records
            .get(&key)
            .into_iter()
            .flatten()
            .filter(|record| record.token == lease.token)
        {
            let bytes = window.bytes(record.bytes_range())?;
            let intact =
                bytes.len() == record.len as usize && crc32c::crc32c(bytes) == record.bytes_crc;
            loaded.push((record, intact.then(|| bytes.to_vec())));
        }
    }
    Ok(loaded)
}
