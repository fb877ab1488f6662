//! Plain Python values to MessagePack. It only gives up on others: `_values.py` says why.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rmp::encode as put;

use crate::{BIG_INT, NESTING_MAX, cpython, measure, objects};

/// A larger batch is measured first, so that one past its limit is refused without being built.
const UNMEASURED_BYTES_MAX: usize = 4 << 20;

enum Stop {
    GiveUp,
    Raise(PyErr),
}

impl From<PyErr> for Stop {
    fn from(error: PyErr) -> Self {
        Self::Raise(error)
    }
}

/// Encodes `values` end to end, or gives `None` if one is not plain or passes a limit.
#[pyfunction]
pub fn encode<'py>(
    values: &Bound<'py, PyList>,
    value_bytes_max: usize,
    bytes_max: usize,
) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let mut encoded = encode_within(values, value_bytes_max, bytes_max.min(UNMEASURED_BYTES_MAX));
    if matches!(encoded, Err(Stop::GiveUp)) && measure::may_fit(values, value_bytes_max, bytes_max)
    {
        encoded = encode_within(values, value_bytes_max, bytes_max);
    }
    match encoded {
        Ok(bytes) => Ok(Some(PyBytes::new(values.py(), &bytes))),
        Err(Stop::GiveUp) => Ok(None),
        Err(Stop::Raise(error)) => Err(error),
    }
}

fn encode_within(
    values: &Bound<'_, PyList>,
    value_bytes_max: usize,
    bytes_max: usize,
) -> Result<Vec<u8>, Stop> {
    let mut encoder = Encoder { out: put::ByteBuf::with_capacity(4096), len_max: 0 };
    for value in values {
        encoder.len_max = bytes_max.min(encoder.out.as_slice().len() + value_bytes_max);
        encoder.value(&value, NESTING_MAX)?;
        encoder.fits(0)?;
    }
    Ok(encoder.out.into_vec())
}

/// Writing to a `ByteBuf` cannot fail, so those results are dropped.
struct Encoder {
    out: put::ByteBuf,
    len_max: usize,
}

impl Encoder {
    fn value(&mut self, value: &Bound<'_, PyAny>, nesting_left: usize) -> Result<(), Stop> {
        if let Ok(text) = value.cast_exact::<PyString>() {
            return self.text(text);
        }
        if let Ok(integer) = value.cast_exact::<PyInt>() {
            return self.integer(integer);
        }
        if let Ok(map) = value.cast_exact::<PyDict>() {
            return self.map(map, nesting_left.checked_sub(1).ok_or(Stop::GiveUp)?);
        }
        if let Ok(list) = value.cast_exact::<PyList>() {
            return self.array(list.iter(), nesting_left);
        }
        if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            return self.array(tuple.iter(), nesting_left);
        }
        if value.is_none() {
            let _ = put::write_nil(&mut self.out);
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            let _ = put::write_bool(&mut self.out, flag.is_true());
        } else if let Ok(real) = value.cast_exact::<PyFloat>()
            && real.value().is_finite()
        {
            let _ = put::write_f64(&mut self.out, real.value());
        } else if value.get_type().is(objects::binary_type(value.py())?) {
            let bytes = value.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes();
            self.fits(bytes.len())?;
            let _ = put::write_bin(&mut self.out, bytes);
        } else {
            return Err(Stop::GiveUp);
        }
        Ok(())
    }

    /// `len`, if that many more bytes are within the limit.
    fn fits(&self, len: usize) -> Result<u32, Stop> {
        let fits = self.out.as_slice().len() + len <= self.len_max;
        u32::try_from(len).ok().filter(|_| fits).ok_or(Stop::GiveUp)
    }

    fn text(&mut self, text: &Bound<'_, PyString>) -> Result<(), Stop> {
        let with_surrogates;
        let utf8 = match text.to_str() {
            Ok(text) => text.as_bytes(),
            Err(_) => {
                with_surrogates = cpython::utf8(text)?;
                with_surrogates.as_bytes()
            }
        };
        let len = self.fits(utf8.len())?;
        let _ = put::write_str_len(&mut self.out, len);
        self.out.as_mut_vec().extend(utf8);
        Ok(())
    }

    fn integer(&mut self, integer: &Bound<'_, PyInt>) -> Result<(), Stop> {
        if let Ok(signed) = integer.extract() {
            let _ = put::write_sint(&mut self.out, signed);
        } else if let Ok(unsigned) = integer.extract() {
            let _ = put::write_uint(&mut self.out, unsigned);
        } else {
            let len = self.fits(integer.call_method0("bit_length")?.extract::<usize>()? / 8 + 1)?;
            let signed = [("signed", true)].into_py_dict(integer.py())?;
            let bytes = integer.call_method("to_bytes", (len, "big"), Some(&signed))?;
            let _ = put::write_ext_meta(&mut self.out, len, BIG_INT);
            self.out.as_mut_vec().extend(bytes.extract::<&[u8]>().map_err(PyErr::from)?);
        }
        Ok(())
    }

    fn map(&mut self, map: &Bound<'_, PyDict>, nesting_left: usize) -> Result<(), Stop> {
        let len = self.fits(map.len())?;
        let _ = put::write_map_len(&mut self.out, len);
        for (key, value) in map {
            self.text(key.cast_exact().map_err(|_| Stop::GiveUp)?)?;
            self.value(&value, nesting_left)?;
        }
        Ok(())
    }

    fn array<'py>(
        &mut self,
        mut items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        nesting_left: usize,
    ) -> Result<(), Stop> {
        let nesting_left = nesting_left.checked_sub(1).ok_or(Stop::GiveUp)?;
        let len = self.fits(items.len())?;
        let _ = put::write_array_len(&mut self.out, len);
        // Exactly as many as were announced, even if a finalizer changes the list meanwhile.
        (0..len).try_for_each(|_| self.value(&items.next().ok_or(Stop::GiveUp)?, nesting_left))
    }
}
