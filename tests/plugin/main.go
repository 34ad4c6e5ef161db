// A kubelet plugin for the tests. It is written in Go because real plugins are, so the tests meet their gRPC library.
//
//	plugin csi NAME [ABILITY...]   a CSI driver and its registrar; see driver.go
//	plugin device RESOURCE         a device plugin that offers two devices
package main

import (
	"context"
	"log"
	"net"
	"os"
	"os/signal"
	"path"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const kubeletFolder = "/var/lib/kubelet"

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	var announcement net.Listener
	switch {
	case len(os.Args) >= 3 && os.Args[1] == "csi":
		announcement = startDriver(os.Args[2], os.Args[3:])
	case len(os.Args) == 3 && os.Args[1] == "device":
		announcement = startDevicePlugin(os.Args[2])
	default:
		log.Fatal("usage: plugin csi NAME [ABILITY...] | plugin device RESOURCE")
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

func startDevicePlugin(resource string) net.Listener {
	folder, socket := kubeletFolder+"/device-plugins/", path.Base(resource)+".sock"
	listener := serve(folder+socket, func(method string, stream grpc.ServerStream) error {
		if method != "ListAndWatch" {
			return stream.SendMsg(&Empty{})
		}
		devices := []*Devices_Device{{Id: "a", Health: "Healthy"}, {Id: "b", Health: "Healthy"}}
		err := stream.SendMsg(&Devices{Devices: devices})
		<-stream.Context().Done()
		return err
	})
	// Most plugins dial like this. It makes the socket's path the `:authority`, which strict servers refuse.
	dial := func(_ context.Context, address string) (net.Conn, error) { return net.Dial("unix", address) }
	kubelet, err := grpc.Dial(folder+"kubelet.sock",
		grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	request := &DeviceRegistration{Version: "v1beta1", Endpoint: socket, ResourceName: resource}
	check(kubelet.Invoke(context.Background(), "/v1beta1.Registration/Register", request, &Empty{}))
	return listener
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
