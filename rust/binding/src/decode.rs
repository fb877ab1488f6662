//! MessagePack to Python values. The bytes come from a disk, so no length in them is trusted.

use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString};
use rmp::Marker;

use crate::{BIG_INT, NESTING_MAX, cpython, objects};

/// A piece of a read ends after this many values, a few milliseconds' worth.
const PIECE_VALUES: usize = 20_000;
const CACHED_BYTES_MAX: usize = 31;
const CACHE_SLOTS: usize = 2048;

type Slot = Option<(Box<[u8]>, Py<PyAny>)>;

/// Short strings, keys above all, recur. A cached one costs no allocation and has its hash.
static STRINGS: Mutex<Vec<Slot>> = Mutex::new(Vec::new());

pub fn malformed() -> PyErr {
    PyValueError::new_err("the bytes are not a value that sessionwal stores")
}

/// Decodes exactly one value.
#[pyfunction]
pub fn decode<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let decoded = with_decoder(py, data, |decoder| {
        let value = decoder.value(NESTING_MAX)?;
        if decoder.rest.is_empty() { Ok(value) } else { Err(malformed()) }
    });
    // A UnicodeDecodeError would carry the content.
    decoded
        .map_err(|error| if error.is_instance_of::<PyValueError>(py) { malformed() } else { error })
}

/// Decodes some events from the front of `bytes`, and moves `bytes` and `seqs` past them.
///
/// After a `ValueError`, `seqs` starts with the event that is at fault.
pub fn piece<'py>(
    py: Python<'py>,
    bytes: &mut &[u8],
    seqs: &mut std::ops::Range<u64>,
) -> PyResult<Bound<'py, PyList>> {
    let events = PyList::empty(py);
    *bytes = with_decoder(py, bytes, |decoder| {
        while !seqs.is_empty() && decoder.values < PIECE_VALUES {
            let event = decoder.value(NESTING_MAX)?;
            let is_last = seqs.start + 1 == seqs.end;
            if !is_event(&event, seqs.start)? || is_last && !decoder.rest.is_empty() {
                return Err(malformed());
            }
            events.append(event)?;
            seqs.start += 1;
        }
        Ok(decoder.rest)
    })?;
    Ok(events)
}

fn is_event(value: &Bound<'_, PyAny>, seq: u64) -> PyResult<bool> {
    let (py, Ok(event)) = (value.py(), value.cast_exact::<PyDict>()) else { return Ok(false) };
    let has_seq = |given: Bound<'_, PyAny>| {
        given.is_exact_instance_of::<PyInt>() && given.extract().ok() == Some(seq)
    };
    Ok(event.get_item(intern!(py, "seq"))?.is_some_and(has_seq)
        && event
            .get_item(intern!(py, "type"))?
            .is_some_and(|kind| kind.is_exact_instance_of::<PyString>()))
}

fn with_decoder<'py, 'data, T>(
    py: Python<'py>,
    data: &'data [u8],
    decode: impl FnOnce(&mut Decoder<'py, 'data, '_>) -> PyResult<T>,
) -> PyResult<T> {
    // Never waited for: its holder may be this thread, or one that a fork has left behind.
    let mut cache = STRINGS.try_lock().ok();
    cache.iter_mut().for_each(|cache| cache.resize_with(CACHE_SLOTS, || None));
    let strings = cache.as_mut().map_or(&mut [][..], |cache| cache);
    let mut decoder = Decoder { py, rest: data, strings, items: Vec::new(), values: 0 };
    cpython::without_collector(py, || decode(&mut decoder))
}

struct Decoder<'py, 'data, 'cache> {
    py: Python<'py>,
    rest: &'data [u8],
    strings: &'cache mut [Slot],
    /// The items of the lists that are being decoded.
    items: Vec<Bound<'py, PyAny>>,
    values: usize,
}

impl<'py, 'data> Decoder<'py, 'data, '_> {
    fn value(&mut self, nesting_left: usize) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        let signed = |number: i64| Ok(PyInt::new(py, number).into_any());
        self.values += 1;
        match Marker::from_u8(u8::from_be_bytes(self.array()?)) {
            Marker::FixStr(len) => self.text(len.into()),
            Marker::Str8 => self.len::<1>().and_then(|len| self.text(len)),
            Marker::Str16 => self.len::<2>().and_then(|len| self.text(len)),
            Marker::Str32 => self.len::<4>().and_then(|len| self.text(len)),
            Marker::FixMap(len) => self.map(len.into(), nesting_left),
            Marker::Map16 => self.len::<2>().and_then(|len| self.map(len, nesting_left)),
            Marker::Map32 => self.len::<4>().and_then(|len| self.map(len, nesting_left)),
            Marker::FixArray(len) => self.list(len.into(), nesting_left),
            Marker::Array16 => self.len::<2>().and_then(|len| self.list(len, nesting_left)),
            Marker::Array32 => self.len::<4>().and_then(|len| self.list(len, nesting_left)),
            Marker::Null => Ok(py.None().into_bound(py)),
            Marker::True => Ok(PyBool::new(py, true).to_owned().into_any()),
            Marker::False => Ok(PyBool::new(py, false).to_owned().into_any()),
            Marker::FixPos(number) => signed(number.into()),
            Marker::FixNeg(number) => signed(number.into()),
            Marker::U8 => signed(u8::from_be_bytes(self.array()?).into()),
            Marker::U16 => signed(u16::from_be_bytes(self.array()?).into()),
            Marker::U32 => signed(u32::from_be_bytes(self.array()?).into()),
            Marker::U64 => Ok(PyInt::new(py, u64::from_be_bytes(self.array()?)).into_any()),
            Marker::I8 => signed(i8::from_be_bytes(self.array()?).into()),
            Marker::I16 => signed(i16::from_be_bytes(self.array()?).into()),
            Marker::I32 => signed(i32::from_be_bytes(self.array()?).into()),
            Marker::I64 => signed(i64::from_be_bytes(self.array()?)),
            Marker::F64 => match f64::from_be_bytes(self.array()?) {
                real if real.is_finite() => Ok(PyFloat::new(py, real).into_any()),
                _ => Err(malformed()),
            },
            Marker::Bin8 => self.len::<1>().and_then(|len| self.binary(len)),
            Marker::Bin16 => self.len::<2>().and_then(|len| self.binary(len)),
            Marker::Bin32 => self.len::<4>().and_then(|len| self.binary(len)),
            Marker::FixExt1 => self.big_int(1),
            Marker::FixExt2 => self.big_int(2),
            Marker::FixExt4 => self.big_int(4),
            Marker::FixExt8 => self.big_int(8),
            Marker::FixExt16 => self.big_int(16),
            Marker::Ext8 => self.len::<1>().and_then(|len| self.big_int(len)),
            Marker::Ext16 => self.len::<2>().and_then(|len| self.big_int(len)),
            Marker::Ext32 => self.len::<4>().and_then(|len| self.big_int(len)),
            Marker::F32 | Marker::Reserved => Err(malformed()),
        }
    }

    fn take(&mut self, len: usize) -> PyResult<&'data [u8]> {
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    fn array<const N: usize>(&mut self) -> PyResult<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| malformed())
    }

    fn len<const N: usize>(&mut self) -> PyResult<usize> {
        Ok(self.array::<N>()?.into_iter().fold(0, |len, digit| len << 8 | usize::from(digit)))
    }

    fn text(&mut self, len: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, utf8) = (self.py, self.take(len)?);
        let slot = (len <= CACHED_BYTES_MAX).then(|| slot_of(utf8));
        match slot.and_then(|slot| self.strings.get_mut(slot)) {
            Some(Some((cached, text))) if **cached == *utf8 => Ok(text.bind(py).clone()),
            Some(slot) => cpython::text(py, utf8)
                .inspect(|text| *slot = Some((utf8.into(), text.clone().unbind()))),
            None => cpython::text(py, utf8),
        }
    }

    fn map(&mut self, len: usize, nesting_left: usize) -> PyResult<Bound<'py, PyAny>> {
        let nesting_left = nesting_left.checked_sub(1).ok_or_else(malformed)?;
        let map = PyDict::new(self.py);
        for _ in 0..len {
            let key = self.value(0)?.cast_into_exact::<PyString>().map_err(|_| malformed())?;
            map.set_item(key, self.value(nesting_left)?)?;
        }
        Ok(map.into_any())
    }

    fn list(&mut self, len: usize, nesting_left: usize) -> PyResult<Bound<'py, PyAny>> {
        let nesting_left = nesting_left.checked_sub(1).ok_or_else(malformed)?;
        let first = self.items.len();
        for _ in 0..len {
            let item = self.value(nesting_left)?;
            self.items.push(item);
        }
        Ok(PyList::new(self.py, self.items.drain(first..))?.into_any())
    }

    fn binary(&mut self, len: usize) -> PyResult<Bound<'py, PyAny>> {
        objects::binary_type(self.py)?.call1((PyBytes::new(self.py, self.take(len)?),))
    }

    fn big_int(&mut self, len: usize) -> PyResult<Bound<'py, PyAny>> {
        if i8::from_be_bytes(self.array()?) != BIG_INT {
            return Err(malformed());
        }
        let signed = [("signed", true)].into_py_dict(self.py)?;
        self.py.get_type::<PyInt>().call_method(
            "from_bytes",
            (self.take(len)?, "big"),
            Some(&signed),
        )
    }
}

/// A collision costs a cache miss and no more, so the hash can be a weak one.
fn slot_of(utf8: &[u8]) -> usize {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    let mixed = match (utf8.first_chunk(), utf8.last_chunk()) {
        (Some(&first), Some(&last)) => {
            u64::from_le_bytes(first) ^ u64::from_be_bytes(last).rotate_left(5)
        }
        _ => word(utf8),
    };
    (mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize % CACHE_SLOTS
}
