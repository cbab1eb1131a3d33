// Receives pushes through Pyroscope's own API module, on loopback, and appends what it decodes to the file "received".
//
// The file "mode" makes it misbehave. With the arguments CERT KEY CLIENT_CA it speaks TLS, and wants a client certificate.
package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"
	profilev1 "github.com/grafana/pyroscope/api/gen/proto/go/google/v1"
	pushv1 "github.com/grafana/pyroscope/api/gen/proto/go/push/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/push/v1/pushv1connect"
	"google.golang.org/protobuf/proto"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

type sink struct {
	sync.Mutex
	out *json.Encoder
}

// decode refuses what the real server refuses at its default limits. Unmarshal refuses text that is not UTF-8.
func decode(raw []byte) (*profilev1.Profile, error) {
	if unpacked, err := gzip.NewReader(bytes.NewReader(raw)); err == nil {
		raw = must(io.ReadAll(unpacked))
	}
	profile := &profilev1.Profile{}
	if err := proto.Unmarshal(raw, profile); err != nil {
		return nil, err
	}
	hasDash := func(kind *profilev1.ValueType) bool { return strings.Contains(profile.StringTable[kind.Type], "-") }
	switch {
	case len(raw) > 4<<20 || len(profile.Sample) > 16000:
		return nil, errors.New("too large")
	case slices.ContainsFunc(profile.SampleType, hasDash):
		return nil, errors.New("a dash in a type")
	case time.Since(time.Unix(0, profile.TimeNanos)) > time.Hour:
		return nil, errors.New("too old")
	}
	return profile, nil
}

func (s *sink) Push(_ context.Context, request *connect.Request[pushv1.PushRequest]) (*connect.Response[pushv1.PushResponse], error) {
	s.Lock()
	defer s.Unlock()
	for _, series := range request.Msg.Series {
		labels := map[string]string{}
		for _, pair := range series.Labels {
			labels[pair.Name] = pair.Value
		}
		for _, raw := range series.Samples {
			profile, err := decode(raw.RawProfile)
			if err != nil {
				return nil, connect.NewError(connect.CodeInvalidArgument, err)
			}
			for column, kind := range profile.SampleType {
				text := profile.StringTable
				must(0, s.out.Encode(map[string]any{
					"labels": labels, "time": profile.TimeNanos, "stacks": stacks(profile, column),
					"type":          labels["__name__"] + ":" + text[kind.Type] + ":" + text[kind.Unit],
					"authorization": request.Header().Get("Authorization"), "tenant": request.Header().Get("X-Scope-OrgID"),
				}))
			}
		}
	}
	return connect.NewResponse(&pushv1.PushResponse{}), nil
}

func stacks(profile *profilev1.Profile, column int) map[string]int64 {
	functions, locations := map[uint64]string{}, map[uint64][]*profilev1.Line{}
	for _, function := range profile.Function {
		functions[function.Id] = strings.ReplaceAll(profile.StringTable[function.Name], ";", ":")
	}
	for _, location := range profile.Location {
		locations[location.Id] = location.Line
	}
	sums := map[string]int64{}
	for _, sample := range profile.Sample {
		var names []string
		for _, id := range sample.LocationId {
			for _, line := range locations[id] {
				names = append(names, functions[line.FunctionId])
			}
		}
		slices.Reverse(names)
		sums[strings.Join(names, ";")] += sample.Value[column]
	}
	return sums
}

func main() {
	received := must(os.Create("received"))
	path, handler := pushv1connect.NewPusherServiceHandler(&sink{out: json.NewEncoder(received)})
	http.HandleFunc(path, func(reply http.ResponseWriter, request *http.Request) {
		mode, _ := os.ReadFile("mode")
		switch string(mode) {
		case "down":
			panic(http.ErrAbortHandler)
		case "busy":
			http.Error(reply, "slow down", http.StatusTooManyRequests)
		case "refusing":
			http.Error(reply, "bad: "+request.Header.Get("Authorization"), http.StatusBadRequest)
		case "moved":
			http.Redirect(reply, request, "/elsewhere", http.StatusTemporaryRedirect)
		case "slow":
			time.Sleep(300 * time.Millisecond)
			fallthrough
		default:
			handler.ServeHTTP(reply, request)
		}
	})
	http.HandleFunc("/elsewhere", func(http.ResponseWriter, *http.Request) { must(os.Create("followed")) })
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	must(0, os.WriteFile("address", []byte(listener.Addr().String()), 0o600))
	if len(os.Args) == 4 {
		clients := x509.NewCertPool()
		clients.AppendCertsFromPEM(must(os.ReadFile(os.Args[3])))
		own := []tls.Certificate{must(tls.LoadX509KeyPair(os.Args[1], os.Args[2]))}
		listener = tls.NewListener(listener, &tls.Config{Certificates: own, ClientCAs: clients, ClientAuth: tls.RequireAndVerifyClientCert})
	}
	fmt.Println("ready")
	log.Fatal(http.Serve(listener, nil))
}
