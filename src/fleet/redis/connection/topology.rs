//! Which server owns each slot. Outside a Cluster, one owns them all.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::cluster::{SlotMap, find_owners, missing_slots};
use super::context::{Deployment, StoreContext};
use super::endpoint::Endpoint;
use super::link::Handover;
use super::node::{Job, Node, Router};
use super::probe::SLOTS;
use super::sentinel::{Failover, Sentinels};
use crate::error::Error;
use crate::sync::unpoisoned;

const SHORTEST_REFRESH: Duration = Duration::from_millis(250);
/// A Cluster's nodes redirect calls when a slot moves.
const CLUSTER_REFRESH: Duration = Duration::from_secs(30);
/// An announcement can be missed, so the Sentinels are also asked this often.
const SENTINEL_REFRESH: Duration = Duration::from_secs(1);
const ALL_SLOTS: RangeInclusive<u16> = 0..=SLOTS - 1;
/// One endpoint does not say where its shards are, so this many slots are tried, evenly spaced.
const SAMPLED_SLOTS: u16 = 32;

/// Who says where the servers are.
#[allow(clippy::large_enum_variant, reason = "a store has one")]
pub(super) enum Directory {
    Fixed(Endpoint),
    Cluster { seeds: Vec<Endpoint> },
    Sentinels(Arc<Sentinels>),
}

pub(super) struct Topology {
    pub context: Arc<StoreContext>,
    directory: Directory,
    /// In order of slot.
    owners: ArcSwap<Vec<(RangeInclusive<u16>, Arc<Node>)>>,
    /// The owners, and servers that a redirect has named since the last refresh.
    nodes: Mutex<Vec<Arc<Node>>>,
}

impl Topology {
    pub(super) fn start(directory: Directory, context: StoreContext) -> Arc<Self> {
        let (owners, nodes) = Default::default();
        let topology = Arc::new(Self { context: Arc::new(context), directory, owners, nodes });
        let (weak, context) = (Arc::downgrade(&topology), topology.context.clone());
        let runtime = &topology.context.runtime;
        match &topology.directory {
            Directory::Fixed(server) => topology.adopt(vec![(ALL_SLOTS, server.clone())]),
            Directory::Cluster { .. } => {
                drop(runtime.spawn(follow(weak, context, CLUSTER_REFRESH)))
            }
            Directory::Sentinels(sentinels) => {
                runtime.spawn(follow_sentinels(weak, context, sentinels.clone()));
            }
        }
        topology
    }

    /// Finds the servers, and sees that each can run the script.
    pub(super) async fn verify(self: &Arc<Self>) -> Result<(), Error> {
        self.refresh().await?;
        let nodes = unpoisoned(self.nodes.lock()).clone();
        try_join_all(nodes.iter().map(|node| node.link.probe(node.link.probed_slot()))).await?;
        if let (Deployment::Sharded, [node]) = (self.context.deployment, &nodes[..]) {
            let slots = (1..SAMPLED_SLOTS).map(|sample| sample * (SLOTS / SAMPLED_SLOTS));
            try_join_all(slots.map(|slot| node.link.probe(slot))).await?;
        }
        Ok(())
    }

    pub(super) fn is_up(&self, slot: u16) -> bool {
        self.with_owner(slot, |node| node.link.is_up()) == Some(true)
    }

    pub(super) fn handover(&self, slot: u16) -> Option<Handover> {
        self.with_owner(slot, |node| node.link.handover())
    }

    fn with_owner<R>(&self, slot: u16, visit: impl FnOnce(&Node) -> R) -> Option<R> {
        let owners = self.owners.load();
        let (slots, node) = owners.get(owners.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then(|| visit(node))
    }

    pub(super) fn is_available(&self) -> bool {
        let owners = self.owners.load();
        missing_slots(&owners) == 0 && owners.iter().all(|(_, it)| it.link.serves_all_its_slots())
    }

    fn node(
        self: &Arc<Self>,
        nodes: &mut Vec<Arc<Node>>,
        server: Endpoint,
        slot: u16,
    ) -> Arc<Node> {
        if let Some(known) = nodes.iter().find(|it| it.link.endpoint.address() == server.address())
        {
            return known.clone();
        }
        let node = Arc::new(Node::start(server, slot, &self.context, Arc::<Self>::downgrade(self)));
        nodes.push(node.clone());
        node
    }

    async fn refresh(self: &Arc<Self>) -> Result<(), Error> {
        let nodes = unpoisoned(self.nodes.lock()).clone();
        self.adopt(match &self.directory {
            Directory::Fixed(_) => return Ok(()),
            Directory::Cluster { seeds } => {
                let up = nodes.iter().filter(|it| it.link.is_up()).map(|it| &it.link.endpoint);
                let servers: Vec<_> = up.chain(seeds).collect();
                find_owners(servers.into_iter(), &self.context).await?
            }
            Directory::Sentinels(sentinels) => {
                let current = nodes.first().map(|node| &node.link.endpoint);
                vec![(ALL_SLOTS, sentinels.find_primary(current, &self.context).await?)]
            }
        });
        Ok(())
    }

    fn adopt(self: &Arc<Self>, map: SlotMap) {
        let mut nodes = unpoisoned(self.nodes.lock());
        let mut owners = Vec::with_capacity(map.len());
        for (slots, server) in map {
            owners.push((slots.clone(), self.node(&mut nodes, server, *slots.start())));
        }
        nodes.retain(|node| {
            let mut owned = owners.iter().filter(|(_, owner)| Arc::ptr_eq(owner, node));
            let Some((first, _)) = owned.clone().next() else { return false };
            // A probe of another node's slot is redirected, and proves little.
            if !owned.any(|(slots, _)| slots.contains(&node.link.probed_slot())) {
                node.link.set_probed_slot(*first.start());
            }
            true
        });
        self.owners.store(Arc::new(owners));
    }
}

impl Router for Topology {
    fn submit(&self, job: Job) -> bool {
        self.with_owner(job.call.slot, |node| node.submit(job)) == Some(true)
    }

    fn redirected(
        self: Arc<Self>,
        from: &Endpoint,
        (address, slot): (&str, u16),
        is_asking: bool,
    ) -> Option<Arc<Node>> {
        if !is_asking {
            self.context.owners_changed.notify_one();
        }
        let (host, port) = address.rsplit_once(':')?;
        let server = from.sibling(host, port.parse().ok()?);
        let mut nodes = unpoisoned(self.nodes.lock());
        Some(self.node(&mut nodes, server, slot))
    }
}

impl Drop for Topology {
    fn drop(&mut self) {
        // Lets `follow` end.
        self.context.owners_changed.notify_one();
    }
}

/// Follows the primary until the store is dropped, and leaves it the moment that a Sentinel
/// announces another: the old one still takes writes, and they would be lost.
async fn follow_sentinels(
    topology: Weak<Topology>,
    context: Arc<StoreContext>,
    sentinels: Arc<Sentinels>,
) {
    let (sender, mut failovers) = mpsc::unbounded_channel();
    let switch = async {
        loop {
            // An announcement ends the round of questions, whose answers may be older than it.
            let Failover { from, to } = tokio::select! {
                biased;
                Some(failover) = failovers.recv() => failover,
                () = follow(topology.clone(), context.clone(), SENTINEL_REFRESH) => return,
            };
            let Some(topology) = topology.upgrade() else { return };
            // A Sentinel that lags may announce a failover that is long past.
            if topology.with_owner(0, |it| it.link.endpoint.address() == from.address())
                == Some(true)
            {
                topology.adopt(vec![(ALL_SLOTS, to)]);
            }
        }
    };
    tokio::select! {
        () = switch => {}
        () = sentinels.listen(context.patience(), |failover| _ = sender.send(failover)) => {}
    }
}

/// Keeps the owners current until the store is dropped.
async fn follow(topology: Weak<Topology>, context: Arc<StoreContext>, interval: Duration) {
    while let Some(topology) = topology.upgrade() {
        let is_settled =
            topology.refresh().await.is_ok() && missing_slots(&topology.owners.load()) == 0;
        drop(topology);
        sleep(SHORTEST_REFRESH).await;
        if is_settled {
            let _ = timeout(interval - SHORTEST_REFRESH, context.owners_changed.notified()).await;
        }
    }
}
