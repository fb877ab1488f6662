use crate::error::Error;

pub type Attempt<T> = Result<T, Failure>;

/// Why something is not stored.
pub enum Failure {
    /// It may be tried again.
    Write(Error),
    /// A failed sync may have marked lost pages clean, so a retry would prove nothing.
    Sync(Error),
}

impl Failure {
    /// Whether it ends the lease.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Sync(_) | Self::Write(Error::OwnershipLost(_)))
    }

    pub fn for_later_calls(&self) -> Error {
        match self {
            Self::Write(error) => error.clone(),
            Self::Sync(error) => Error::OwnershipLost(error.to_string()),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Write(error) | Failure::Sync(error)) = failure;
        error
    }
}
