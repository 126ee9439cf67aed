// Graphs of kernels and memsets. Of the nodes that may run next, the newest does, so a missing
// dependency gives a wrong answer.

#include "graphs.h"

#include <algorithm>
#include <set>

namespace standin {

// CUDA_MEMSET_NODE_PARAMS in cuda.h.
struct MemsetParams {
    char* start;
    size_t pitch;
    unsigned value, element_bytes;
    size_t width, height;
};

struct Node {
    Operation operation;
    std::set<const Node*> dependencies;
};

struct Graph {
    std::deque<Node> nodes;
};

// It takes device memory, so that a leak shows and instantiation can fail.
struct Instance {
    static constexpr size_t NODE_BYTES = 256;

    Device& device;
    std::vector<Operation> operations;
    Mark last_launch = {};

    size_t bytes() const { return NODE_BYTES * operations.size(); }
    ~Instance() { device.counters.bytes_in_use -= bytes(); }
};

static std::set<Graph*>& live_graphs = *new std::set<Graph*>;
// Queued launches share an instance, which so outlives its handle. No handle is used twice.
static auto& instances = *new std::map<uintptr_t, std::shared_ptr<Instance>>;

static Status add_node(Node** added, Graph* graph, Node* const* dependencies, size_t count,
                       Operation operation) {
    if (!added || !live_graphs.count(graph) || (count && !dependencies)) return InvalidValue;
    std::set<const Node*> distinct(dependencies, dependencies + count);
    auto is_named = [&](const Node& node) { return distinct.count(&node); };
    if (size_t(std::count_if(graph->nodes.begin(), graph->nodes.end(), is_named)) != count)
        return InvalidValue;
    *added = &graph->nodes.emplace_back(Node{std::move(operation), std::move(distinct)});
    return Success;
}

static std::vector<Operation> in_running_order(const Graph& graph) {
    std::vector<Operation> operations;
    std::set<const Node*> done;
    auto may_run = [&](const Node& node) {
        auto is_done = [&](const Node* other) { return done.count(other); };
        return !is_done(&node) &&
               std::all_of(node.dependencies.begin(), node.dependencies.end(), is_done);
    };
    while (done.size() < graph.nodes.size()) {
        const Node& next = *std::find_if(graph.nodes.rbegin(), graph.nodes.rend(), may_run);
        done.insert(&next);
        operations.push_back(next.operation);
    }
    return operations;
}

EXPORT Status cuGraphCreate(Graph** graph, unsigned flags) {
    WITH_CONTEXT;
    if (!graph || flags) return InvalidValue;
    live_graphs.insert(*graph = new Graph);
    return Success;
}

EXPORT Status cuGraphDestroy(Graph* graph) {
    Call call;
    if (!live_graphs.erase(graph)) return InvalidValue;
    delete graph;
    return Success;
}

EXPORT Status cuGraphAddKernelNode_v2(Node** added, Graph* graph, Node* const* dependencies,
                                      size_t count, const KernelParams* params) {
    WITH_CONTEXT;
    Operation operation;
    if (Status status = prepare_kernel(device, *params, operation)) return status;
    return add_node(added, graph, dependencies, count, std::move(operation));
}

EXPORT Status cuGraphAddMemsetNode(Node** added, Graph* graph, Node* const* dependencies,
                                   size_t count, const MemsetParams* params, Device* context) {
    WITH_CONTEXT;
    if (context != &device) return InvalidContext;
    auto [start, pitch, value, element_bytes, width, height] = *params;
    if (!width || !height) return InvalidValue;
    if (height > 1) fault("a memset of several rows is not emulated; add it to driver/graphs.cc");
    Operation operation;
    if (Status status = prepare_memset(device, start, value, element_bytes, width, operation))
        return status;
    return add_node(added, graph, dependencies, count, std::move(operation));
}

EXPORT Status cuGraphInstantiateWithFlags(uintptr_t* handle, Graph* graph,
                                          unsigned long long flags) {
    static uintptr_t last_handle = 0;
    WITH_CONTEXT;
    if (!handle || !live_graphs.count(graph)) return InvalidValue;
    if (flags) fault("a graph's flags are not emulated; add them to driver/graphs.cc");
    for (const Node& node : graph->nodes) {
        if (node.operation.device != &device) return InvalidValue;
    }
    std::shared_ptr<Instance> instance(new Instance{device, in_running_order(*graph)});
    device.counters.bytes_in_use += instance->bytes();
    if (device.counters.bytes_in_use > device.capacity) return OutOfMemory;
    device.counters.instantiations++;
    instances[*handle = ++last_handle] = instance;
    return Success;
}

EXPORT Status cuGraphExecDestroy(uintptr_t handle) {
    Call call;
    auto found = instances.find(handle);
    if (found == instances.end()) fault("a graph is destroyed twice, or was never instantiated");
    if (current_device() != &found->second->device)
        fault("a graph is destroyed in another context");
    instances.erase(found);
    return Success;
}

static bool is_instance_for(const Stream& stream, uintptr_t handle) {
    return instances.count(handle) && &instances[handle]->device == stream.device;
}

EXPORT Status cuGraphUpload(uintptr_t handle, void* stream_handle) {
    WITH_STREAM(stream_handle);
    return is_instance_for(stream, handle) ? Success : InvalidValue;
}

EXPORT Status cuGraphLaunch(uintptr_t handle, void* stream_handle) {
    WITH_STREAM(stream_handle);
    if (!is_instance_for(stream, handle)) return InvalidValue;
    std::shared_ptr<Instance> instance = instances[handle];
    for (const Operation& operation : instance->operations) {
        operation.check();
        if (operation.kernel) device.count_kernel(operation.kernel);
    }
    device.counters.launches++, device.counters.graph_launches++;
    // Launches of one instance run in order, on whichever streams they are.
    instance->last_launch = enqueue(stream, [instance, previous = instance->last_launch] {
        if (!advance(previous)) return false;
        for (const Operation& operation : instance->operations) operation.run();
        return true;
    });
    return Success;
}

}  // namespace standin
