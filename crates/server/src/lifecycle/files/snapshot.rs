//! The files that one version of a model was loaded from, so that a restart runs the same model.
//!
//! Small files are copied. Large ones are only recognised again, and a restart is refused once one
//! has changed. Workers run from the model's own folder for as long as that is unchanged.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use walkdir::WalkDir;

use super::layout;
use crate::base::{TempDir, locked};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 4096;

pub struct Snapshot {
    scope: Scope,
    /// By path within the model's folder.
    entries: BTreeMap<PathBuf, Entry>,
    copies: Mutex<Copies>,
}

/// What belongs to the version.
struct Scope {
    folder: PathBuf,
    version: i64,
    /// The config, a Python environment that lies in the folder, and what the model writes itself.
    excluded: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Entry {
    Folder,
    File { len: u64, mode: u32, modified: Option<SystemTime>, changed: (i64, i64) },
}

#[derive(Default)]
struct Listing {
    entries: BTreeMap<PathBuf, Entry>,
    /// Hidden files, other versions, and what is excluded.
    others: Vec<PathBuf>,
}

#[derive(Default)]
struct Copies {
    /// The copied files, one after another. It has no name, so it goes however the server ends.
    store: Option<File>,
    ranges: BTreeMap<PathBuf, Range<u64>>,
    /// A repository with the folder as it was, once a restart has needed one.
    restored: Option<TempDir>,
}

impl Snapshot {
    pub fn take(folder: &Path, version: i64, environment: Option<PathBuf>) -> Self {
        // A worker gets the config that was loaded from the server, and not from its file.
        let excluded = environment.into_iter().chain([folder.join(layout::CONFIG)]).collect();
        let scope = Scope { folder: folder.into(), version, excluded };
        let entries = scope.list().entries;
        // With no room for copies, as in a read-only container, every file counts as large.
        let copies = Copies::make(folder, &entries).unwrap_or_default().into();
        Self { scope, entries, copies }
    }

    /// Takes the files that were written during the load for the model's own, such as a download
    /// or a log, and lets them change. Code that was there before is never that.
    pub fn exclude_written(&mut self) {
        let now = self.scope.list().entries;
        let changed = self.entries.iter().filter(|&(path, it)| now.get(path) != Some(it));
        let changed = changed.map(|(path, _)| path).filter(|path| !is_code(path));
        let added = now.keys().filter(|&path| !self.entries.contains_key(path));
        let written: BTreeSet<_> = changed.chain(added).cloned().collect();
        self.entries.retain(|path, _| !path.ancestors().any(|it| written.contains(it)));
        self.scope.excluded.extend(written.iter().map(|path| self.scope.folder.join(path)));
    }

    /// Gives `start` a folder with the files as they were, and fails if they changed meanwhile.
    pub fn start<T, E: From<String>>(
        &self,
        start: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<T, E> {
        let (folder, now) = (&self.scope.folder, self.scope.list());
        if self.is_same(&now) {
            let started = start(folder)?;
            if self.scope.list().entries != now.entries {
                return Err(format!("{} changed while the worker started", folder.display()).into());
            }
            return Ok(started);
        }
        self.check_uncopied(&now)?;
        let copy = self.restore(&now).map_err(|error| {
            format!("{} has changed, and its copy cannot be written: {error}", folder.display())
        })?;
        let started = start(&copy)?;
        self.check_uncopied(&self.scope.list())?;
        Ok(started)
    }

    /// A file that was only touched, or deployed again, is the same.
    fn is_same(&self, now: &Listing) -> bool {
        let copies = locked(&self.copies);
        let is_same = |(path, entry): (&PathBuf, &Entry)| {
            self.entries.get(path) == Some(entry) || copies.is_copy_of(&self.scope.folder, path)
        };
        now.entries.len() == self.entries.len() && now.entries.iter().all(is_same)
    }

    fn check_uncopied(&self, now: &Listing) -> Result<(), String> {
        let copies = locked(&self.copies);
        for (path, entry) in &self.entries {
            let is_kept = *entry == Entry::Folder || copies.ranges.contains_key(path);
            if !is_kept && now.entries.get(path) != Some(entry) {
                return Err(format!(
                    "{} has changed since the model was loaded, and the server had no room for a \
                     copy of it; load the model again, or restart the server",
                    self.scope.folder.join(path).display()
                ));
            }
        }
        Ok(())
    }

    /// Returns a folder of the copies, with links to all else.
    fn restore(&self, now: &Listing) -> io::Result<PathBuf> {
        let (folder, mut copies) = (&self.scope.folder, locked(&self.copies));
        let name = folder.file_name().unwrap_or_default();
        if let Some(restored) = &copies.restored {
            return Ok(restored.path.join(name));
        }
        let temp_dir = TempDir::new()?;
        let copy = temp_dir.path.join(name);
        fs::create_dir(&copy)?;
        for (path, entry) in &self.entries {
            match (entry, copies.store.as_ref().zip(copies.ranges.get(path))) {
                (Entry::Folder, _) => fs::create_dir(copy.join(path))?,
                (&Entry::File { mode, modified, .. }, Some((mut store, range))) => {
                    let mut file = File::create(copy.join(path))?;
                    store.seek(SeekFrom::Start(range.start))?;
                    io::copy(&mut store.take(range.end - range.start), &mut file)?;
                    modified.map_or(Ok(()), |time| file.set_modified(time))?;
                    file.set_permissions(Permissions::from_mode(mode & 0o777 | 0o600))?;
                }
                (Entry::File { .. }, None) => symlink(folder.join(path), copy.join(path))?,
            }
        }
        // These links are for a model that reaches beyond its version. Any may have no place here.
        for path in now.others.iter().filter(|it| !it.ends_with("__pycache__")) {
            let _ = symlink(folder.join(path), copy.join(path));
        }
        for neighbour in folder.parent().into_iter().flat_map(fs::read_dir).flatten().flatten() {
            let _ = symlink(neighbour.path(), temp_dir.path.join(neighbour.file_name()));
        }
        copies.restored = Some(temp_dir);
        Ok(copy)
    }
}

impl Scope {
    fn list(&self) -> Listing {
        let mut listing = Listing::default();
        let walk = WalkDir::new(&self.folder).follow_links(true).min_depth(1).into_iter();
        let within = |path: &Path| path.strip_prefix(&self.folder).unwrap_or(path).to_owned();
        let walk = walk.filter_entry(|entry| {
            let (name, kind) = (entry.file_name(), entry.file_type());
            let version = layout::version(name).filter(|_| entry.depth() == 1);
            let is_other = layout::is_junk(name)
                || version.is_some_and(|version| version != self.version)
                || self.excluded.contains(entry.path())
                || !(kind.is_dir() || kind.is_file());
            if is_other {
                listing.others.push(within(entry.path()));
            }
            !is_other
        });
        for found in walk.flatten() {
            let Ok(file) = found.metadata() else { continue };
            let changed = (file.ctime(), file.ctime_nsec());
            let entry = match file.is_dir() {
                true => Entry::Folder,
                false => Entry::File {
                    len: file.len(),
                    mode: file.mode(),
                    modified: file.modified().ok(),
                    changed,
                },
            };
            listing.entries.insert(within(found.path()), entry);
        }
        listing
    }
}

impl Copies {
    fn make(folder: &Path, entries: &BTreeMap<PathBuf, Entry>) -> io::Result<Self> {
        let small = entries.iter().filter_map(|(path, entry)| match *entry {
            Entry::File { len, .. } if len <= MAX_FILE_BYTES => Some((path, len)),
            _ => None,
        });
        let mut small: Vec<_> = small.collect();
        small.sort_by_key(|&(path, len)| (!is_code(path), len));
        let (mut store, mut ranges, mut end) = (tempfile::tempfile()?, BTreeMap::new(), 0);
        for (path, len) in small.into_iter().take(MAX_FILES) {
            // What the server cannot read, its worker cannot either.
            if end + len <= MAX_BYTES
                && let Ok(file) = File::open(folder.join(path))
            {
                let start = end;
                end += io::copy(&mut file.take(len), &mut store)?;
                ranges.insert(path.clone(), start..end);
            }
        }
        Ok(Self { store: Some(store), ranges, restored: None })
    }

    fn is_copy_of(&self, folder: &Path, path: &Path) -> bool {
        let (Some(store), Some(range)) = (&self.store, self.ranges.get(path)) else { return false };
        let (file, len) = (folder.join(path), range.end - range.start);
        let mut copy = vec![0; len as usize];
        fs::metadata(&file).is_ok_and(|it| it.len() == len)
            && store.read_exact_at(&mut copy, range.start).is_ok()
            && fs::read(&file).is_ok_and(|it| it == copy)
    }
}

fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "py")
}
