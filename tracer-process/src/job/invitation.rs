//! A job that has asked to be traced, through Python's `systrace.record`.
//!
//! It does for itself what ptrace would: it opens its own memory, and loads the library. So neither
//! Yama nor a seccomp filter stands in the way, and nobody else gains a right. On a socket that
//! keeps messages apart:
//!
//! 1. The job sends its `/proc/self/mem`.
//! 2. We send `load SONAME PATH`, with the library and the channel. The job completes the path with
//!    its own number for the library.
//! 3. We send `recording`.
//! 4. The job sends anything, to end the capture.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recv, recvmsg, sendmsg};

use crate::payload::Payload;

/// A last request is seen to have ended only if the recording goes on after it.
const LAST_REST: Duration = Duration::from_millis(6);
/// A job that dies closes its socket before it has exited, and its death belongs in the trace.
const TIME_TO_DIE: Duration = Duration::from_secs(10);

pub struct Invitation {
    socket: OwnedFd,
    pub(super) memory: File,
    ends: OnceLock<Instant>,
}

impl Invitation {
    pub fn accept(socket: impl AsFd) -> Result<Self> {
        let socket = socket.as_fd().try_clone_to_owned()?;
        let (mut text, mut space) = ([0; 16], nix::cmsg_space!(RawFd));
        let mut text = [IoSliceMut::new(&mut text)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(socket.as_raw_fd(), &mut text, Some(&mut space), flags);
        let message = message.context("no job has sent an invitation")?;
        let memory = match message.cmsgs()?.next() {
            // SAFETY: the descriptor has just arrived, so nothing else owns it.
            Some(ControlMessageOwned::ScmRights(fds)) => unsafe { File::from_raw_fd(fds[0]) },
            _ => bail!("the job's invitation lacks its memory"),
        };
        Ok(Self {
            socket,
            memory,
            ends: OnceLock::new(),
        })
    }

    /// Returns at once.
    pub fn ask_to_load(&self, payload: &Payload, library_and_channel: [File; 2]) -> Result<()> {
        let files = library_and_channel.each_ref().map(File::as_raw_fd);
        let text = format!("load {} {}", payload.soname, payload.path(""));
        self.send(&text, &[ControlMessage::ScmRights(&files)])
            .context("cannot pass the sidecar to the job")
    }

    pub fn announce(&self) {
        // A job that no longer listens has withdrawn.
        let _ = self.send("recording", &[]);
    }

    /// Whether the job has asked for the end, and so only waits for us.
    pub fn is_job_waiting(&self) -> bool {
        self.peek().is_ok_and(|bytes| bytes > 0)
    }

    /// Whether the capture should end.
    pub fn is_withdrawn(&self) -> bool {
        let delay = match self.peek() {
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => return false,
            Ok(1..) => LAST_REST,
            _ => TIME_TO_DIE,
        };
        *self.ends.get_or_init(|| Instant::now() + delay) <= Instant::now()
    }

    fn peek(&self) -> nix::Result<usize> {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        recv(self.socket.as_raw_fd(), &mut [0], flags)
    }

    fn send(&self, text: &str, rights: &[ControlMessage<'_>]) -> nix::Result<()> {
        let (socket, text) = (self.socket.as_raw_fd(), [IoSlice::new(text.as_bytes())]);
        sendmsg::<()>(socket, &text, rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)
    }
}
