//! Messages over a Unix socket, which may carry file descriptors.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

/// Sends the message's length, the file count, the message, and then one byte carrying each file descriptor.
pub(super) fn send(mut socket: &UnixStream, message: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    socket.write_all([message.len(), files.len()].map(usize::to_le_bytes).as_flattened())?;
    socket.write_all(message)?;
    for file in files.chunks(1) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(file));
        retry_on_intr(|| {
            rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
        })?;
    }
    Ok(())
}

pub(super) fn receive(mut socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut header = [[0; size_of::<usize>()]; 2];
    socket.read_exact(header.as_flattened_mut())?;
    let [length, file_count] = header.map(usize::from_le_bytes);
    let mut message = vec![0; length];
    socket.read_exact(&mut message)?;
    let files = (0..file_count).map(|_| receive_file(socket)).collect::<io::Result<_>>()?;
    Ok((message, files))
}

fn receive_file(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if received.bytes == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("too many open files to meet the other ranks; raise `ulimit -n`"))
}
