// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Sends a TCP connection to a Service straight to a backend, by changing the address given to connect().
// This is a short cut: on any miss or doubt the address stays as it is, and the nftables table does the work.
#include <linux/bpf.h>
#include <linux/in.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "kernel.h"

#define PROCEED 1

// The kernel lets only programs that may be used under the GPL read its structures.
char LICENSE[] SEC("license") = "GPL";

// The inode number of the node's network namespace.
volatile const __u32 node_namespace;

// The layouts below are repeated in src/layout.rs. Addresses and ports are in network order; IPv4 is v4-mapped.
struct address {
	__u32 ip[4];
	__u32 port;
};

struct pool {
	__u32 id;
	__u32 size;
};

struct slot {
	__u32 pool;
	__u32 index;
};

struct detour {
	struct address frontend;
	struct address backend;
};

struct seat {
	__u64 cookie; // of the socket that has it, or zero
	struct detour detour;
	struct bpf_spin_lock lock;
};

#define SEATS 8192

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		__uint(type, kind);                    \
		__uint(map_flags, BPF_F_NO_PREALLOC);  \
		__uint(max_entries, entries);          \
		__type(key, key_type);                 \
		__type(value, value_type);             \
	} name SEC(".maps")

MAP(frontends, BPF_MAP_TYPE_HASH, struct address, struct pool, 1); // sized by the loader
MAP(backends, BPF_MAP_TYPE_HASH, struct slot, struct address, 1);  // sized by the loader
MAP(node_addresses, BPF_MAP_TYPE_HASH, struct address, __u8, 16384);
// From a namespace's inode number to its cookie, which is zero until its first connection.
MAP(pod_namespaces, BPF_MAP_TYPE_HASH, __u32, __u64, 4096);
// These two outlive the programs, so that getpeername() is right across an upgrade. A new layout needs a new name.
// A socket's cookie picks its seat. If that is taken it uses the second, which has no limit but costs far more to add to.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SEATS);
	__type(key, __u32);
	__type(value, struct seat);
} seats_v1 SEC(".maps");
MAP(detours_v1, BPF_MAP_TYPE_SK_STORAGE, int, struct detour, 0);

static __always_inline struct address address4(struct bpf_sock_addr *ctx)
{
	return (struct address){{0, 0, bpf_htonl(0xffff), ctx->user_ip4}, ctx->user_port};
}

static __always_inline struct address address6(struct bpf_sock_addr *ctx)
{
	return (struct address){{ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3]}, ctx->user_port};
}

static __always_inline void set_address4(struct bpf_sock_addr *ctx, const struct address *address)
{
	ctx->user_ip4 = address->ip[3];
	ctx->user_port = address->port;
}

static __always_inline void set_address6(struct bpf_sock_addr *ctx, const struct address *address)
{
	ctx->user_ip6[0] = address->ip[0];
	ctx->user_ip6[1] = address->ip[1];
	ctx->user_ip6[2] = address->ip[2];
	ctx->user_ip6[3] = address->ip[3];
	ctx->user_port = address->port;
}

static __always_inline bool is_ipv4(const struct address *address)
{
	return !address->ip[0] && !address->ip[1] && address->ip[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_loopback(const struct address *address)
{
	return is_ipv4(address) && address->ip[3] == bpf_htonl(INADDR_LOOPBACK);
}

// Such a socket's owner has asked for a particular source or route, which may not lead to the backend.
static __always_inline bool is_steered(struct bpf_sock *socket)
{
	return socket->src_ip4 || socket->bound_dev_if || socket->mark;
}

static __always_inline bool is_pod(struct bpf_sock_addr *ctx, __u32 inode)
{
	__u64 *known = bpf_map_lookup_elem(&pod_namespaces, &inode);
	if (!known)
		return false;
	// Inode numbers are reused, and the map grows stale while the daemon is down. Cookies are not reused.
	__u64 cookie = bpf_get_netns_cookie(ctx);
	if (!*known)
		*known = cookie;
	return *known == cookie;
}

static __always_inline bool may_take_short_cut(struct bpf_sock_addr *ctx, const struct address *frontend)
{
	struct bpf_sock *socket = ctx->sk;
	if (is_steered(socket))
		return false;
	// A kernel client, such as NFS, may keep the changed address for ever.
	struct sock *sock = (struct sock *)bpf_skc_to_tcp_sock(socket);
	if (!sock || BPF_CORE_READ_BITFIELD(sock, sk_kern_sock))
		return false;

	struct net *net = sock->__sk_common.skc_net.net;
	__u32 inode = net->ns.inum;
	if (is_loopback(frontend))
		return inode == node_namespace;
	struct address ip = *frontend;
	ip.port = 0;
	if (bpf_map_lookup_elem(&node_addresses, &ip))
		return false;
	if (inode == node_namespace)
		return true;
	if (!is_pod(ctx, inode))
		return false;
	// A pod's own rules, such as those of a mesh, must see the Service's address.
	void *hooks4 = net->nf.hooks_ipv4[NF_INET_LOCAL_OUT];
	void *hooks6 = bpf_core_field_exists(net->nf.hooks_ipv6) ? net->nf.hooks_ipv6[NF_INET_LOCAL_OUT] : 0;
	barrier_var(hooks4);
	barrier_var(hooks6);
	return is_ipv4(frontend) ? !hooks4 : !hooks6;
}

static __always_inline struct seat *seat_for(__u64 cookie)
{
	__u32 index = cookie % SEATS;
	return bpf_map_lookup_elem(&seats_v1, &index);
}

static __always_inline bool take_seat(struct seat *seat, __u64 cookie)
{
	bpf_spin_lock(&seat->lock);
	if (!seat->cookie)
		seat->cookie = cookie;
	bpf_spin_unlock(&seat->lock);
	return seat->cookie == cookie;
}

static __always_inline bool remember(struct bpf_sock_addr *ctx, const struct detour *detour)
{
	__u64 cookie = bpf_get_socket_cookie(ctx);
	struct seat *seat = seat_for(cookie);
	if (seat && take_seat(seat, cookie)) {
		seat->detour = *detour;
		return true;
	}
	struct detour *stored = bpf_sk_storage_get(&detours_v1, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (stored)
		*stored = *detour;
	return stored;
}

static __always_inline bool choose_backend(struct bpf_sock_addr *ctx, struct detour *detour)
{
	if (ctx->protocol != IPPROTO_TCP)
		return false;
	struct pool *pool = bpf_map_lookup_elem(&frontends, &detour->frontend);
	if (!pool || !may_take_short_cut(ctx, &detour->frontend))
		return false;
	struct slot slot = {pool->id, bpf_get_prandom_u32() % pool->size};
	struct address *backend = bpf_map_lookup_elem(&backends, &slot);
	if (!backend)
		return false;
	detour->backend = *backend;
	return remember(ctx, detour);
}

// A socket whose first connect() failed may since have been connected elsewhere, so the peer is compared.
static __always_inline bool leads_to(const struct detour *detour, const struct address *peer)
{
	if (!detour || detour->backend.port != peer->port)
		return false;
	for (int word = 0; word < 4; word++)
		if (detour->backend.ip[word] != peer->ip[word])
			return false;
	return true;
}

static __always_inline const struct address *frontend_of(struct bpf_sock_addr *ctx, struct address peer)
{
	__u64 cookie = bpf_get_socket_cookie(ctx);
	struct seat *seat = seat_for(cookie);
	if (seat && seat->cookie == cookie && leads_to(&seat->detour, &peer))
		return &seat->detour.frontend;
	struct detour *detour = bpf_sk_storage_get(&detours_v1, ctx->sk, 0, 0);
	return leads_to(detour, &peer) ? &detour->frontend : 0;
}

SEC("cgroup/connect4")
int connect4(struct bpf_sock_addr *ctx)
{
	struct detour detour = {.frontend = address4(ctx)};
	if (choose_backend(ctx, &detour))
		set_address4(ctx, &detour.backend);
	return PROCEED;
}

SEC("cgroup/connect6")
int connect6(struct bpf_sock_addr *ctx)
{
	struct detour detour = {.frontend = address6(ctx)};
	if (choose_backend(ctx, &detour))
		set_address6(ctx, &detour.backend);
	return PROCEED;
}

SEC("cgroup/sock_release")
int release(struct bpf_sock *socket)
{
	if (socket->protocol != IPPROTO_TCP)
		return PROCEED;
	__u64 cookie = bpf_get_socket_cookie(socket);
	struct seat *seat = seat_for(cookie);
	if (seat && seat->cookie == cookie)
		seat->cookie = 0;
	return PROCEED;
}

SEC("cgroup/getpeername4")
int getpeername4(struct bpf_sock_addr *ctx)
{
	const struct address *frontend = frontend_of(ctx, address4(ctx));
	if (frontend)
		set_address4(ctx, frontend);
	return PROCEED;
}

SEC("cgroup/getpeername6")
int getpeername6(struct bpf_sock_addr *ctx)
{
	const struct address *frontend = frontend_of(ctx, address6(ctx));
	if (frontend)
		set_address6(ctx, frontend);
	return PROCEED;
}
