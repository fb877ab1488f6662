//! Compresses queued events on a second thread, ahead of the round that writes them.

use std::sync::{Arc, Weak};

use crate::format::events::Chunk;
use crate::format::framer::Framer;
use crate::pool::Pool;

pub struct Compressor(Pool);

impl Default for Compressor {
    fn default() -> Self {
        Self(Pool::new("sessionwal-zstd", 1))
    }
}

impl Compressor {
    /// Works from the last chunk back, towards a round that compresses what it finds undone.
    pub fn begin<'a>(&self, framer: Framer, chunks: impl Iterator<Item = &'a Arc<Chunk>>) {
        // Weak, so that a thread that lags keeps no events in memory.
        let chunks: Vec<_> = chunks.map(Arc::downgrade).collect();
        if !chunks.is_empty() {
            let _ = self.0.spawn(chunks, move |chunks| {
                for chunk in chunks.iter().rev().map_while(Weak::upgrade) {
                    framer.prepare(&chunk);
                }
            });
        }
    }

    pub fn shutdown(&self) {
        self.0.shutdown();
    }
}
