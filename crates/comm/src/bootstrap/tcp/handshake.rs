//! How a rank and the server prove to each other that they know the job's secret, without sending it.
//!
//! ```text
//! rank                                 server
//!  ClientNonce(nonce) ────────────────►
//!              ◄────────────────────── Challenge(which secret, nonce, the server's proof)
//!  Proof(the rank's proof) ───────────►
//! ```
//!
//! A proof is an HMAC-SHA256 of the sender's role and both nonces. It is worthless on another connection, or when
//! sent back. A client without the secret sees only random bytes.

use anyhow::{Result, bail};
use ring::hmac;

use super::secret::{Secret, random};
use super::wire::{Message, Nonce, Proof};

#[derive(Clone, Copy)]
enum Role {
    Rank,
    Server,
}

/// What both proofs cover.
#[derive(Clone, Copy)]
pub(super) struct Transcript {
    pub(super) rank_nonce: Nonce,
    pub(super) server_nonce: Nonce,
    /// The port, if it came from torchrun's store. Anyone may write there, and could otherwise name a port of their
    /// own and pass the handshake on. Any other port is left out, since a router may map it.
    pub(super) published_port: Option<u16>,
}

impl Transcript {
    fn bytes(&self, role: Role) -> Vec<u8> {
        let port = self.published_port.unwrap_or(0).to_le_bytes();
        [&[role as u8][..], &self.rank_nonce, &self.server_nonce, &port].concat()
    }

    fn sign(&self, secret: &Secret, role: Role) -> Proof {
        let tag = hmac::sign(&secret.key(), &self.bytes(role));
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }

    fn verify(&self, secret: &Secret, role: Role, proof: &Proof) -> bool {
        hmac::verify(&secret.key(), &self.bytes(role), proof).is_ok()
    }
}

/// Returns the rank's proof, if the server's is valid.
pub(super) fn respond(secret: &Secret, transcript: &Transcript, server_proof: &Proof) -> Option<Proof> {
    transcript.verify(secret, Role::Server, server_proof).then(|| transcript.sign(secret, Role::Rank))
}

/// The server's side of one connection.
pub struct Verifier {
    secret: Secret,
    published_port: Option<u16>,
    stage: Stage,
}

enum Stage {
    New,
    Challenged(Transcript),
    Authenticated,
}

impl Verifier {
    pub fn new(secret: &Secret, published_port: Option<u16>) -> Self {
        Self { secret: secret.clone(), published_port, stage: Stage::New }
    }

    /// Returns the reply to the client's next message, if one is due. After an error the client must be dropped.
    pub fn handle(&mut self, message: &Message) -> Result<Option<Message>> {
        match (&self.stage, message) {
            (Stage::New, &Message::ClientNonce(rank_nonce)) => {
                let nonce = random();
                let transcript =
                    Transcript { rank_nonce, server_nonce: nonce, published_port: self.published_port };
                let proof = transcript.sign(&self.secret, Role::Server);
                self.stage = Stage::Challenged(transcript);
                Ok(Some(Message::Challenge { secret: self.secret.id(), nonce, proof }))
            }
            (Stage::Challenged(transcript), Message::Proof(proof))
                if transcript.verify(&self.secret, Role::Rank, proof) =>
            {
                self.stage = Stage::Authenticated;
                Ok(None)
            }
            _ => bail!("the client did not prove the secret"),
        }
    }

    /// Whether the client has proved the secret.
    pub fn is_authenticated(&self) -> bool {
        matches!(self.stage, Stage::Authenticated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a verifier that has been sent the same nonce each time, with the rank's transcript and the server's
    /// proof.
    fn challenged(secret: &Secret) -> (Verifier, Transcript, Proof) {
        let (mut verifier, rank_nonce) = (Verifier::new(secret, Some(4000)), [1; 16]);
        let Ok(Some(Message::Challenge { nonce, proof, .. })) =
            verifier.handle(&Message::ClientNonce(rank_nonce))
        else {
            panic!("no challenge")
        };
        (verifier, Transcript { rank_nonce, server_nonce: nonce, published_port: Some(4000) }, proof)
    }

    #[test]
    fn a_ranks_proof_holds_on_its_own_connection_only() {
        let secret = Secret::random();
        let (mut first, transcript, server_proof) = challenged(&secret);
        let recorded = respond(&secret, &transcript, &server_proof).unwrap();
        assert!(first.handle(&Message::Proof(recorded)).is_ok() && first.is_authenticated());

        let (mut second, transcript, reflected) = challenged(&secret);
        for proof in [recorded, reflected, transcript.sign(&Secret::random(), Role::Rank)] {
            assert!(second.handle(&Message::Proof(proof)).is_err() && !second.is_authenticated());
        }
    }

    #[test]
    fn a_servers_proof_holds_for_one_secret_nonce_and_port() {
        let secret = Secret::random();
        let (_, transcript, proof) = challenged(&secret);
        assert!(respond(&Secret::random(), &transcript, &proof).is_none());
        assert!(respond(&secret, &Transcript { rank_nonce: [2; 16], ..transcript }, &proof).is_none());
        assert!(respond(&secret, &Transcript { published_port: Some(4001), ..transcript }, &proof).is_none());
    }
}
