//! What steps and their guards work on.

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::Stats;
use crate::comm::{Activity, Agreed, Among, Comm, Local, Position};
use crate::executor::Lanes;
use crate::job::Job;
use crate::route::Router;

pub struct Runtime {
    pub job: Job,
    pub router: Router,
    pub lanes: Lanes,
    pub comm: Comm,
}

impl Runtime {
    /// Does work that involves no other rank, at a point where the peers' next call is an exchange
    /// of headers.
    pub fn locally<T>(&mut self, work: impl FnOnce(&mut Self) -> Local<T>) -> Agreed<T> {
        let own = work(self);
        self.comm.agree(Among::Peers, own)
    }

    /// See [`Lanes::report_bad_index`].
    pub fn report_bad_index(&mut self, waits: bool) -> &mut Comm {
        self.lanes.report_bad_index(&mut self.comm, waits);
        &mut self.comm
    }

    /// Says what this rank is doing, other than reducing a bucket. All ranks must be doing the same.
    pub fn start(&mut self, doing: &str) {
        self.move_to(xxh3_64(doing.as_bytes()), Activity::Other(doing.into()));
    }

    pub fn move_to(&mut self, layout: u64, activity: Activity) {
        let (hook, step, epoch) = (self.router.hooks.name.clone(), self.job.step(), self.job.epoch);
        self.comm.position = Position { hook, step, epoch, layout, activity };
    }

    /// Between steps, waits for all ranks, and brings out a fault from the last plan.
    pub fn barrier(&mut self, doing: &str) -> Agreed<()> {
        self.start(doing);
        self.lanes.rewind();
        self.comm.barrier(Among::Node)?;
        self.wait_for_peers()?;
        self.comm.hear_from_all()
    }

    /// Waits for the device with the transport's timeout, and then for the peers.
    pub fn wait_for_peers(&mut self) -> Agreed<()> {
        self.locally(|rt| Ok(rt.lanes.lane()?.wait()?))?;
        self.report_bad_index(true).barrier(Among::Peers)
    }

    /// What any peer has.
    pub fn union<T: Ord + Serialize + DeserializeOwned>(
        &mut self,
        own: Vec<T>,
    ) -> Agreed<BTreeSet<T>> {
        self.report_bad_index(false).barrier(Among::Peers)?;
        Ok(self.comm.gather(Among::Peers, own)?.into_iter().flatten().collect())
    }

    /// What hooks have sent.
    pub fn payload(&self) -> u64 {
        self.lanes.stats().payload.total() - self.job.hosts_payload
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.lanes.stats();
        stats.absorb(&self.comm.stats());
        stats.absorb(&self.job.stats);
        stats.absorb(&self.job.earlier_stats);
        Stats { steps: self.job.step(), ..stats }
    }

    pub fn restart_stats(&mut self, earlier: Stats) {
        self.lanes.idle().for_each(|lane| lane.stats = Stats::default());
        self.comm.reset_stats();
        (self.job.stats, self.job.hosts_payload) = Default::default();
        self.job.earlier_stats = earlier;
    }
}
