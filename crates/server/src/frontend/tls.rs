//! TLS for the HTTP and gRPC ports, by rustls.

use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::base::{Credentials, locked};

/// A connection, encrypted or not.
pub type Connection = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

#[derive(Clone)]
pub struct Tls {
    files: Arc<Credentials>,
    /// Its name in ALPN, which gRPC clients insist on.
    protocol: &'static str,
    acceptor: Arc<Mutex<TlsAcceptor>>,
}

impl Tls {
    pub fn new(files: Credentials, protocol: &'static str) -> Result<Self, String> {
        let acceptor = Arc::new(Mutex::new(acceptor(&files, protocol)?));
        Ok(Self { files: files.into(), protocol, acceptor })
    }

    /// Reads the files again, for new connections. If that fails, nothing changes.
    pub fn reload(&self) -> Result<(), String> {
        acceptor(&self.files, self.protocol).map(|new| *locked(&self.acceptor) = new)
    }

    pub async fn accept(&self, stream: impl Duplex + 'static) -> std::io::Result<Connection> {
        let accepting = locked(&self.acceptor).accept(stream);
        Ok(Box::new(accepting.await?))
    }
}

fn acceptor(files: &Credentials, protocol: &str) -> Result<TlsAcceptor, String> {
    #[expect(deprecated, reason = "the post-quantum provider is a large C build")]
    let provider = Arc::new(ring::default_provider());
    let builder = ServerConfig::builder_with_provider(provider.clone());
    let builder = builder.with_safe_default_protocol_versions().map_err(|it| it.to_string())?;
    let builder = match &files.authorities {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read::<CertificateDer>(path, "certificate")?);
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
            let unfit = |error| format!("{}: {error}", path.display());
            builder.with_client_cert_verifier(verifier.map_err(unfit)?)
        }
    };
    let chain = read(&files.certificate, "certificate")?;
    let key = read::<PrivateKeyDer>(&files.key, "unencrypted private key")?.swap_remove(0);
    let mut config = builder.with_single_cert(chain, key).map_err(|error| {
        let (certificate, key) = (files.certificate.display(), files.key.display());
        format!("cannot use the certificate {certificate} with the key {key}: {error}")
    })?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(Arc::new(config).into())
}

/// At least one.
fn read<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>, String> {
    let unreadable = |error: &dyn ToString| format!("{}: {}", path.display(), error.to_string());
    let bytes = std::fs::read(path).map_err(|error| unreadable(&error))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    match T::pem_slice_iter(text).collect::<Result<Vec<_>, pem::Error>>() {
        Ok(items) if items.is_empty() => Err(unreadable(&format!("it has no {what} in PEM form"))),
        items => items.map_err(|error| unreadable(&error)),
    }
}
