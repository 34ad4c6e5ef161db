// A kubelet plugin for the tests. It is written in Go because real plugins are, so the tests meet their gRPC library.
//
//	plugin csi NAME [ABILITY...]   a CSI driver and its registrar; see driver.go
//	plugin device RESOURCE         a device plugin; see devices.go
//	plugin dra NAME COPY API...    a DRA driver; see dra.go
//	plugin claims                  prints the claims that the pod resources API lists
//	plugin holders VERSION         prints what the pod resources API lists
//	plugin pinned                  the same for CPUs and memory
//	plugin get NAMESPACE POD...    asks the pod resources API for each pod
package main

import (
	"log"
	"net"
	"os"
	"os/signal"
	"path"
	"syscall"

	"google.golang.org/grpc"
)

const kubeletFolder = "/var/lib/kubelet"
const podResourcesSocket = kubeletFolder + "/pod-resources/kubelet.sock"

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	var announcement net.Listener
	switch {
	case len(os.Args) >= 3 && os.Args[1] == "csi":
		announcement = startDriver(os.Args[2], os.Args[3:])
	case len(os.Args) >= 5 && os.Args[1] == "dra":
		announcement = startDRADriver(os.Args[2], os.Args[3], os.Args[4:])
	case len(os.Args) == 2 && os.Args[1] == "claims":
		printClaimHolders()
		return
	case len(os.Args) == 3 && os.Args[1] == "device":
		go runDevicePlugin(os.Args[2])
		<-stop
		return
	case len(os.Args) == 2 && os.Args[1] == "pinned":
		printPinned()
		return
	case len(os.Args) == 3 && os.Args[1] == "holders":
		printHolders(os.Args[2])
		return
	case len(os.Args) >= 4 && os.Args[1] == "get":
		printPods(os.Args[2], os.Args[3:])
		return
	default:
		log.Fatal("unknown arguments: see the top of main.go")
	}
	<-stop
	// Closing removes the socket, which is how a plugin deregisters.
	check(announcement.Close())
}

// serve answers every call on a new socket with one function.
func serve(socket string, handle func(method string, stream grpc.ServerStream) error) net.Listener {
	check(os.RemoveAll(socket))
	listener, err := net.Listen("unix", socket)
	check(err)
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		return handle(path.Base(method), stream)
	}))
	go server.Serve(listener)
	return listener
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
