//! Makes a running query fail when its user has had enough.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use anyhow::anyhow;
use datafusion::error::Result;
use futures::task::AtomicWaker;

use crate::lazy_table::external;

/// A signal handler may set a flag, but not wake a task, so a thread looks this often.
const POLL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Interrupt {
    is_raised: AtomicBool,
    waker: AtomicWaker,
}

impl Interrupt {
    /// Calls `work`, whose queries fail once `is_cancelled`.
    pub(crate) fn when<T>(&self, is_cancelled: fn() -> bool, work: impl FnOnce() -> T) -> T {
        let result = thread::scope(|scope| {
            let (_working, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                    if is_cancelled() {
                        self.is_raised.store(true, Ordering::SeqCst);
                        self.waker.wake();
                    }
                }
            });
            work()
        });
        self.is_raised.store(false, Ordering::SeqCst);
        result
    }

    pub(super) async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        let watched = poll_fn(|context| {
            self.waker.register(context.waker());
            match self.is_raised.load(Ordering::SeqCst) {
                true => Poll::Ready(Err(external(anyhow!("the query was cancelled")))),
                false => work.as_mut().poll(context),
            }
        });
        watched.await
    }
}
