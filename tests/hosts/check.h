/* Ends a host with perftap's last error unless a condition holds. */
#define CHECK(holds)                                                                                         \
    do {                                                                                                     \
        if (!(holds)) {                                                                                      \
            printf("line %d: %s\n", __LINE__, perftap_last_error());                                         \
            exit(1);                                                                                         \
        }                                                                                                    \
    } while (0)
