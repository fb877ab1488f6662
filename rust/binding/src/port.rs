//! The completion queue: Rust threads push results, and one descriptor wakes the event loop.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use sessionwal_core::disk::fork_count;
use sessionwal_core::{Done, Error, Lock};

use crate::objects::{self, Object};

/// Drops its value only in the process that made it. A forked child leaks it instead: its threads
/// are gone there, its mutexes may be held, and its locks are the parent's.
pub struct Local<T> {
    value: Option<T>,
    forks: u64,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), forks: fork_count() }
    }

    /// `None` in a forked child.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.forks == fork_count())
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.forks != fork_count() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Gives the result, or the core's error.
type Convert = Box<dyn FnOnce(Python<'_>) -> Result<PyResult<Object>, Error> + Send>;

struct Completion {
    future: Object,
    session_id: Option<Py<PyString>>,
    result: Convert,
}

struct Shared {
    /// `None` once the loop is gone.
    queue: Lock<Option<VecDeque<Completion>>>,
    /// Tickets keep this open, so its number is never reused under them.
    wake: Wake,
}

impl Shared {
    fn push(&self, completion: Completion) {
        let mut queue = self.queue.lock();
        let Some(waiting) = queue.as_mut() else { return };
        waiting.push_back(completion);
        let first = waiting.len() == 1;
        drop(queue);
        if first {
            self.wake.signal();
        }
    }
}

/// One event loop's end of the queue.
#[pyclass(frozen, weakref, module = "sessionwal._core")]
pub struct Port(Local<Receiver>);

struct Receiver(Arc<Shared>);

impl Drop for Receiver {
    fn drop(&mut self) {
        // Dropping a writer that has reached nobody releases its session.
        let undelivered = self.0.queue.lock().take();
        drop(undelivered);
    }
}

#[pymethods]
impl Port {
    #[new]
    fn new() -> PyResult<Self> {
        let shared = Shared { queue: Lock::new(Some(VecDeque::new())), wake: Wake::new()? };
        Ok(Self(Local::new(Receiver(Arc::new(shared)))))
    }

    fn fileno(&self, py: Python<'_>) -> PyResult<i32> {
        Ok(self.shared(py)?.wake.reader.as_raw_fd())
    }

    /// Settles the futures whose results have come.
    fn drain(&self, py: Python<'_>) -> PyResult<()> {
        let Some(Receiver(shared)) = self.0.get() else { return Ok(()) };
        shared.wake.clear();
        let mut completions =
            shared.queue.lock().as_mut().map(std::mem::take).unwrap_or_default().into_iter();
        let settled = completions.try_for_each(|completion| completion.settle(py));
        // A KeyboardInterrupt must not cost the others their results.
        completions.for_each(|completion| shared.push(completion));
        settled
    }
}

impl Port {
    fn shared(&self, py: Python<'_>) -> PyResult<&Arc<Shared>> {
        self.0.get().map(|receiver| &receiver.0).ok_or_else(|| objects::forked(py))
    }
}

impl Completion {
    fn settle(self, py: Python<'_>) -> PyResult<()> {
        let future = self.future.bind(py);
        if future.call_method0(intern!(py, "done"))?.is_truthy()? {
            return Ok(());
        }
        let raise = |error| Err(objects::exception(py, error, self.session_id.as_ref()));
        match (self.result)(py).unwrap_or_else(raise) {
            Ok(value) => future.call_method1(intern!(py, "set_result"), (value,)),
            Err(error) => {
                future.call_method1(intern!(py, "set_exception"), (error.into_value(py),))
            }
        }
        .map(drop)
    }
}

/// A future that waits for one operation. Dropped unanswered, it says that the store is closed.
pub struct Ticket {
    shared: Arc<Shared>,
    waiter: Option<(Object, Option<Py<PyString>>)>,
}

impl Ticket {
    /// A ticket on the running loop, and its future.
    pub fn new(py: Python<'_>, session_id: Option<&Py<PyString>>) -> PyResult<(Self, Object)> {
        let (port, future): (Bound<'_, Port>, Object) = objects::new_waiter(py)?.extract()?;
        let waiter = (future.clone_ref(py), session_id.map(|id| id.clone_ref(py)));
        Ok((Self { shared: Arc::clone(port.get().shared(py)?), waiter: Some(waiter) }, future))
    }

    /// `convert` runs later, on the loop.
    pub fn done<T: Send + 'static>(
        mut self,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<Object> + Send + 'static,
    ) -> Done<T> {
        // It goes back even after an error, so that its Python objects are dropped on the loop.
        Box::new(move |result| {
            self.answer(Box::new(move |py| result.map(|value| convert(py, value))))
        })
    }

    fn answer(&mut self, result: Convert) {
        if let Some((future, session_id)) = self.waiter.take() {
            self.shared.push(Completion { future, session_id, result });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let panicked = || Error::OwnershipLost("sessionwal met an internal error".into());
        if self.waiter.is_some() {
            let error = if std::thread::panicking() { panicked() } else { Error::Closed };
            self.answer(Box::new(|_| Err(error)));
        }
    }
}

/// An eventfd on Linux, and a pipe elsewhere.
struct Wake {
    reader: OwnedFd,
    writer: Option<OwnedFd>,
}

impl Wake {
    #[cfg(target_os = "linux")]
    fn new() -> io::Result<Self> {
        use rustix::event::{EventfdFlags, eventfd};
        Ok(Self {
            reader: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            writer: None,
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Self { reader: reader.into(), writer: Some(writer.into()) })
    }

    /// It can fail only by being full, when the loop will wake anyway.
    fn signal(&self) {
        let _ =
            rustix::io::write(self.writer.as_ref().unwrap_or(&self.reader), &1u64.to_ne_bytes());
    }

    fn clear(&self) {
        let _ = rustix::io::read(&self.reader, &mut [0; 64]);
    }
}
