// Takes SIGQUIT as its own order to shut down, beside a JVM. As a program it embeds that JVM, and as
// an agent for -agentpath it is loaded into one. It prints a line once it has the signal.
#include <jvmti.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void shut_down(int signal) { _exit(3); }

static void take_signal(void) {
    signal(SIGQUIT, shut_down);
    dprintf(1, "\n");
}

#ifdef AGENT
static void on_start(jvmtiEnv *tools, JNIEnv *jni, jthread thread) { take_signal(); }

jint Agent_OnLoad(JavaVM *jvm, char *options, void *reserved) {
    jvmtiEnv *tools;
    jvmtiEventCallbacks callbacks = {.VMInit = on_start};
    (*jvm)->GetEnv(jvm, (void **)&tools, JVMTI_VERSION_1_0);
    (*tools)->SetEventCallbacks(tools, &callbacks, sizeof callbacks);
    return (*tools)->SetEventNotificationMode(tools, JVMTI_ENABLE, JVMTI_EVENT_VM_INIT, NULL);
}
#else
int main(void) {
    JavaVM *jvm;
    JNIEnv *jni;
    JavaVMInitArgs arguments = {.version = JNI_VERSION_1_8};
    if (JNI_CreateJavaVM(&jvm, (void **)&jni, &arguments)) return 2;
    take_signal();
    getchar();
    return (*jvm)->DestroyJavaVM(jvm);
}
#endif
