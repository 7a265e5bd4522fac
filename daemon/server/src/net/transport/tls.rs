//! Mutual TLS 1.3 from the cluster key.
//!
//! Every daemon derives the same certificate authority from a key. It makes a signer of its own, has each of its keys'
//! authorities certify that, and signs a fresh leaf with it. So one chain convinces every daemon that has any of its keys.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::cipher_suite;
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer, UnixTime};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::Key;

/// The name in every leaf. A daemon proves that it has the key, not which host it is.
pub const NAME: &str = "muster";

/// What comes before the seed in an Ed25519 private key in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// A moment within rcgen's default validity, so that a node with a wrong clock still links.
#[derive(Debug)]
struct StoppedClock;

impl TimeProvider for StoppedClock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Duration::from_secs(1_000_000_000)))
    }
}

/// A daemon's credentials, for both ends of a connection.
pub struct Tls {
    client: ClientConfig,
    server: ServerConfig,
}

fn signer_named(name: &str, below: u8) -> CertificateParams {
    let mut signer = CertificateParams::default();
    signer.distinguished_name.push(DnType::CommonName, name);
    signer.is_ca = IsCa::Ca(BasicConstraints::Constrained(below));
    signer
}

/// Its name tells it from those of other keys, which saves trying their signatures.
fn authority(secret: &[u8; 32]) -> Result<(CertificateParams, KeyPair), rcgen::Error> {
    let derive = |purpose: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), purpose);
    let pkcs8 = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, derive(b"muster certificate authority").as_ref()].concat());
    let name = format!("muster cluster {}", hex::encode(&derive(b"muster authority name").as_ref()[..8]));
    Ok((signer_named(&name, 1), KeyPair::from_pkcs8_der_and_sign_algo(&pkcs8, &PKCS_ED25519)?))
}

impl Tls {
    pub fn new(key: &Key) -> Result<Tls, Box<dyn std::error::Error>> {
        let (signer, signer_key) = (signer_named("muster signer", 0), KeyPair::generate_for(&PKCS_ED25519)?);
        let (mut roots, mut chain) = (RootCertStore::empty(), Vec::new());
        for secret in key.secrets() {
            let (authority, authority_key) = authority(secret)?;
            roots.add(authority.self_signed(&authority_key)?.into())?;
            chain.push(signer.signed_by(&signer_key, &Issuer::new(authority, authority_key))?.into());
        }
        let roots = Arc::new(roots);

        let leaf_key = KeyPair::generate_for(&PKCS_ED25519)?;
        let mut leaf = CertificateParams::new([NAME.to_owned()])?;
        leaf.distinguished_name.push(DnType::CommonName, "muster daemon");
        chain.insert(0, leaf.signed_by(&leaf_key, &Issuer::new(signer, signer_key))?.into());
        let leaf_key = PrivateKeyDer::Pkcs8(leaf_key.serialize_der().into());

        let provider = Arc::new(CryptoProvider {
            // The first is the fastest wherever the processor has AES instructions.
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256, cipher_suite::TLS13_CHACHA20_POLY1305_SHA256],
            ..rustls::crypto::aws_lc_rs::default_provider()
        });
        let mut client = ClientConfig::builder_with_details(provider.clone(), Arc::new(StoppedClock))
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), leaf_key.clone_key())?;
        client.resumption = Resumption::disabled();
        let mut server = ServerConfig::builder_with_details(provider.clone(), Arc::new(StoppedClock))
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, provider).build()?)
            .with_single_cert(chain, leaf_key)?;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Tls { client, server })
    }

    /// The dialer's side of a handshake that succeeds only if the acceptor names the same `protocol`.
    pub fn client(&self, protocol: Vec<u8>) -> Arc<ClientConfig> {
        let mut config = self.client.clone();
        config.alpn_protocols = vec![protocol];
        Arc::new(config)
    }

    /// The acceptor's side of the same.
    pub fn server(&self, protocol: Vec<u8>) -> Arc<ServerConfig> {
        let mut config = self.server.clone();
        config.alpn_protocols = vec![protocol];
        Arc::new(config)
    }
}
